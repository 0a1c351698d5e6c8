//! The bytes that belong to a chunk.
//!
//! Four counters start at the four words of the chunk's name and each advance by a step of its own, so a block
//! from another chunk or another offset is wrong. Additions alone keep up with memory.
//! Stores outlive the process: a change here needs a new revision in the namespace.

use kvrack_backend::Key;

const COUNTERS: usize = 4;
const WORD: usize = size_of::<u64>();
const BLOCK: usize = COUNTERS * WORD;

/// One chunk's bytes, taken from start to end in pieces.
pub(super) struct Payload {
    words: [u64; COUNTERS],
    steps: [u64; COUNTERS],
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
        let mut differences = [0; COUNTERS];
        for block in blocks {
            let (found, expected) = (words_of(block), self.advance());
            for counter in 0..COUNTERS {
                differences[counter] |= found[counter] ^ expected[counter];
            }
        }
        bytes_of(self.advance()).starts_with(tail) && differences == [0; COUNTERS]
    }

    fn advance(&mut self) -> [u64; COUNTERS] {
        let words = self.words;
        self.words =
            std::array::from_fn(|counter| words[counter].wrapping_add(self.steps[counter]));
        words
    }
}

fn words_of(block: &[u8; BLOCK]) -> [u64; COUNTERS] {
    let words = block.as_chunks::<WORD>().0;
    std::array::from_fn(|counter| u64::from_le_bytes(words[counter]))
}

fn bytes_of(words: [u64; COUNTERS]) -> [u8; BLOCK] {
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
