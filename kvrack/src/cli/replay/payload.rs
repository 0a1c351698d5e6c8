//! The bytes that belong under a key.
//!
//! Four counters start at the key's four words and each advance by a step of its own, so a block
//! from another chunk or another offset is wrong. Additions alone keep up with memory.
//! Stores outlive the process: a change here needs a new revision in the namespace.

use kvrack_backend::Key;

const LANES: usize = 4;
const WORD: usize = size_of::<u64>();
const BLOCK: usize = LANES * WORD;

/// One chunk's bytes, taken from start to end in pieces.
pub(super) struct Payload {
    words: [u64; LANES],
    steps: [u64; LANES],
}

impl Payload {
    pub(super) fn of(key: &Key) -> Self {
        let words = words_of(key.as_bytes());
        Self { words, steps: words.map(|word| word.swap_bytes() | 1) }
    }

    /// Writes the next piece.
    pub(super) fn fill(&mut self, piece: &mut [u8]) {
        let (blocks, tail) = piece.as_chunks_mut::<BLOCK>();
        for block in blocks {
            *block = bytes_of(self.advance());
        }
        tail.copy_from_slice(&bytes_of(self.advance())[..tail.len()]);
    }

    /// Whether `piece` is what [`fill`](Self::fill) would write next.
    pub(super) fn matches(&mut self, piece: &[u8]) -> bool {
        let (blocks, tail) = piece.as_chunks::<BLOCK>();
        // With no early exit, the loop is vectorised.
        let mut differences = [0; LANES];
        for block in blocks {
            let (found, expected) = (words_of(block), self.advance());
            for lane in 0..LANES {
                differences[lane] |= found[lane] ^ expected[lane];
            }
        }
        bytes_of(self.advance()).starts_with(tail) && differences == [0; LANES]
    }

    fn advance(&mut self) -> [u64; LANES] {
        let words = self.words;
        self.words = std::array::from_fn(|lane| words[lane].wrapping_add(self.steps[lane]));
        words
    }
}

fn words_of(block: &[u8; BLOCK]) -> [u64; LANES] {
    let words = block.as_chunks::<WORD>().0;
    std::array::from_fn(|lane| u64::from_le_bytes(words[lane]))
}

fn bytes_of(words: [u64; LANES]) -> [u8; BLOCK] {
    let mut block = [0; BLOCK];
    block.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_other_key_or_other_offset_is_caught() {
        let key = Key::new(std::array::from_fn(|index| index as u8));
        let mut payload = Payload::of(&key);
        let (mut first, mut second) = ([0; 77], [0; 77]);
        payload.fill(&mut first);
        payload.fill(&mut second);

        let mut payload = Payload::of(&key);
        assert!(payload.matches(&first) && payload.matches(&second));
        assert!(!Payload::of(&key).matches(&second));
        assert!(!Payload::of(&Key::new([1; 32])).matches(&first));
        for index in 0..first.len() {
            let mut changed = first;
            changed[index] ^= 1;
            assert!(!Payload::of(&key).matches(&changed), "byte {index}");
        }
    }
}
