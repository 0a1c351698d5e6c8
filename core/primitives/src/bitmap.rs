//! A fixed number of bits, worked a word at a time.

use std::{
    fmt, iter,
    ops::{BitAnd, BitOr, Not, Range},
};

use kvrack_backend::{Error, Result};

pub(crate) const WORD: usize = u64::BITS as usize;

const EACH_BYTE: u64 = u64::MAX / 0xff;

/// Bits that are numbered from 0. Those past its size are always clear, and cannot be set.
///
/// It shows as `1` and `0`, bit 0 first. `&` and `|` give the smaller of the two sizes.
#[derive(Clone, PartialEq, Eq)]
pub struct Bitmap {
    pub(crate) words: Vec<u64>,
    size: usize,
}

impl Bitmap {
    /// The most bits that [`try_new`](Self::try_new), [`fold`](crate::fold) and
    /// [`unfold`](crate::unfold) make: 2 GiB of them.
    pub const MAX_SIZE: usize = 1 << 34;

    /// `size` clear bits.
    pub fn new(size: usize) -> Self {
        Self { words: vec![0; size.div_ceil(WORD)], size }
    }

    /// As [`new`](Self::new), for a size that comes from outside.
    pub fn try_new(size: usize) -> Result<Self> {
        match size {
            ..=Self::MAX_SIZE => Ok(Self::new(size)),
            _ => Err(Error::input(format!("{size} bits are over the limit of {}", Self::MAX_SIZE))),
        }
    }

    /// How many bits it has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Sets one bit.
    pub fn set(&mut self, index: usize) {
        if index < self.size {
            self.words[index / WORD] |= 1 << (index % WORD);
        }
    }

    /// Clears one bit.
    pub fn clear(&mut self, index: usize) {
        if let Some(word) = self.words.get_mut(index / WORD) {
            *word &= !(1 << (index % WORD));
        }
    }

    /// Whether a bit is set.
    pub fn test(&self, index: usize) -> bool {
        self.words.get(index / WORD).is_some_and(|word| word >> (index % WORD) & 1 == 1)
    }

    /// Sets a run of bits.
    pub fn set_range(&mut self, range: Range<usize>) {
        let last = range.end.min(self.size).checked_sub(1);
        let Some(last) = last.filter(|last| range.start <= *last) else { return };
        let (head, tail) = (u64::MAX << (range.start % WORD), u64::MAX >> (WORD - 1 - last % WORD));
        match &mut self.words[range.start / WORD..=last / WORD] {
            [first, middle @ .., last] => {
                *first |= head;
                middle.fill(u64::MAX);
                *last |= tail;
            }
            only => only.iter_mut().for_each(|word| *word |= head & tail),
        }
    }

    /// How many bits are set.
    pub fn popcount(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// How many bits from 0 on are clear.
    pub fn count_leading_zeros(&self) -> usize {
        self.indices().next().unwrap_or(self.size)
    }

    /// How many bits from 0 on are set.
    pub fn count_leading_ones(&self) -> usize {
        let whole = self.words.iter().take_while(|word| **word == u64::MAX).count();
        whole * WORD + self.words.get(whole).map_or(0, |word| word.trailing_ones() as usize)
    }

    /// The last bit that is set.
    pub fn highest_set_bit(&self) -> Option<usize> {
        let last = self.words.iter().rposition(|word| *word != 0)?;
        Some(last * WORD + self.words[last].ilog2() as usize)
    }

    /// The bits that are set, ascending.
    pub fn indices(&self) -> impl Iterator<Item = usize> {
        self.words.iter().enumerate().flat_map(|(number, &word)| {
            let mut rest = word;
            iter::from_fn(move || {
                let lowest = (rest != 0).then(|| rest.trailing_zeros() as usize)?;
                rest &= rest - 1;
                Some(number * WORD + lowest)
            })
        })
    }

    /// The items at the bits that are set. Bits past the items are passed over.
    pub fn gather<'a, T>(&self, items: &'a [T]) -> impl Iterator<Item = &'a T> {
        self.indices().map_while(|index| items.get(index))
    }

    /// The 64 bits from `start` on.
    pub(crate) fn word_at(&self, start: usize) -> u64 {
        let word = |number: usize| u128::from(self.words.get(number).copied().unwrap_or(0));
        ((word(start / WORD + 1) << WORD | word(start / WORD)) >> (start % WORD)) as u64
    }

    /// Takes the words for `size` bits, and clears what is past it.
    pub(crate) fn from_words(words: impl Iterator<Item = u64>, size: usize) -> Self {
        let mut words: Vec<_> = words.collect();
        words.resize(size.div_ceil(WORD), 0);
        if let Some(last) = words.last_mut() {
            *last &= u64::MAX >> (size.wrapping_neg() % WORD);
        }
        Self { words, size }
    }

    fn combine(&self, other: &Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        let words = self.words.iter().zip(&other.words).map(|(a, b)| combine(*a, *b));
        Self::from_words(words, self.size.min(other.size))
    }
}

impl Extend<usize> for Bitmap {
    /// Sets each of these bits.
    fn extend<I: IntoIterator<Item = usize>>(&mut self, indices: I) {
        indices.into_iter().for_each(|index| self.set(index));
    }
}

impl BitAnd for &Bitmap {
    type Output = Bitmap;

    fn bitand(self, other: Self) -> Bitmap {
        self.combine(other, |a, b| a & b)
    }
}

impl BitOr for &Bitmap {
    type Output = Bitmap;

    fn bitor(self, other: Self) -> Bitmap {
        self.combine(other, |a, b| a | b)
    }
}

impl Not for &Bitmap {
    type Output = Bitmap;

    fn not(self) -> Bitmap {
        Bitmap::from_words(self.words.iter().map(|word| !word), self.size)
    }
}

impl fmt::Display for Bitmap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = vec![0; self.words.len() * WORD];
        let bytes = self.words.iter().flat_map(|word| word.to_le_bytes());
        for (digits, byte) in text.as_chunks_mut().0.iter_mut().zip(bytes) {
            // Eight copies of the byte keep one bit each, which adding 0x7f carries to the top.
            let apart = (u64::from(byte) * EACH_BYTE) & 0x8040_2010_0804_0201;
            *digits = ((apart + 0x7f * EACH_BYTE) >> 7 & EACH_BYTE | (u64::from(b'0') * EACH_BYTE))
                .to_le_bytes();
        }
        f.write_str(str::from_utf8(&text[..self.size]).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Bitmap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bitmap({self})")
    }
}
