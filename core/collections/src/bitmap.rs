//! A fixed number of bits, worked a word at a time.

use std::{iter, ops::Range};

const WORD: usize = u64::BITS as usize;

/// Bits that are numbered from 0. Those past its size are always clear, and cannot be set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bitmap {
    words: Vec<u64>,
    size: usize,
}

impl Bitmap {
    /// `size` clear bits.
    pub fn new(size: usize) -> Self {
        Self { words: vec![0; size.div_ceil(WORD)], size }
    }

    /// Sets one bit.
    pub fn set(&mut self, index: usize) {
        if index < self.size {
            self.words[index / WORD] |= 1 << (index % WORD);
        }
    }

    /// Whether a bit is set.
    pub fn test(&self, index: usize) -> bool {
        self.words.get(index / WORD).is_some_and(|word| word >> (index % WORD) & 1 == 1)
    }

    /// Sets a run of bits.
    pub fn set_range(&mut self, range: Range<usize>) {
        self.each_word(range, |word, mask| *word |= mask);
    }

    /// The last bit that is set.
    pub fn highest_set_bit(&self) -> Option<usize> {
        let last = self.words.iter().rposition(|word| *word != 0)?;
        Some(last * WORD + self.words[last].ilog2() as usize)
    }

    pub(crate) fn clear_range(&mut self, range: Range<usize>) {
        self.each_word(range, |word, mask| *word &= !mask);
    }

    /// The first clear bit from `start` on. The bits past the size count as clear.
    pub(crate) fn next_clear(&self, start: usize) -> usize {
        let rest = self.words.get(start / WORD..).unwrap_or_default();
        let skipped = iter::once(!(u64::MAX << (start % WORD))).chain(iter::repeat(0));
        let mut words = rest.iter().zip(skipped).map(|(word, skipped)| word | skipped).enumerate();
        match words.find(|(_, word)| *word != u64::MAX) {
            Some((number, word)) => (start / WORD + number) * WORD + word.trailing_ones() as usize,
            None => start.max(self.size),
        }
    }

    /// Calls `change` for each word that `range` touches, with the mask of its bits in that word.
    fn each_word(&mut self, range: Range<usize>, change: impl Fn(&mut u64, u64)) {
        let Some(last) =
            range.end.min(self.size).checked_sub(1).filter(|last| range.start <= *last)
        else {
            return;
        };
        let (head, tail) = (u64::MAX << (range.start % WORD), u64::MAX >> (WORD - 1 - last % WORD));
        match &mut self.words[range.start / WORD..=last / WORD] {
            [first, middle @ .., last] => {
                change(first, head);
                middle.iter_mut().for_each(|word| change(word, u64::MAX));
                change(last, tail);
            }
            only => only.iter_mut().for_each(|word| change(word, head & tail)),
        }
    }
}
