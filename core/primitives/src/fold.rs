//! From which chunks are there to which prefixes can be served, and back.

use kvrack_backend::{Error, Result};

use crate::{Bitmap, bitmap::WORD};

/// Which lengths of a prefix every group can serve.
///
/// `found` has a bit for each group, chunk and rank, at `(group * chunks + chunk) * ranks + rank`;
/// bits past its end are absent. A chunk is present when all its ranks are. A group's window is how
/// many chunks before a prefix's end it needs: `None` for full attention, and 1 for recurrent state.
///
/// The result has `chunks + 1` bits, bit `n` for a length of `n`. Bit 0 is always set, and there
/// can be gaps. Sizes past [`Bitmap::MAX_SIZE`] are an error.
pub fn fold(
    found: &Bitmap,
    chunks: usize,
    ranks: usize,
    windows: &[Option<usize>],
) -> Result<Bitmap> {
    size(chunks, ranks, windows)?;
    // Bit `n` says that some group lacks what a length of `n` needs.
    let mut spoilt = Bitmap::new(chunks + 1);
    for (group, window) in windows.iter().enumerate().filter(|(_, window)| **window != Some(0)) {
        let mut lacking = lengths_ending_in_a_gap(found, group * chunks * ranks, chunks, ranks);
        match window.filter(|window| *window < chunks) {
            Some(window) => smear(&mut lacking.words, window),
            None => lacking.set_range(lacking.count_leading_zeros()..chunks + 1),
        }
        spoilt.words.iter_mut().zip(lacking.words).for_each(|(word, more)| *word |= more);
    }
    Ok(!&spoilt)
}

/// The bits, laid out as for [`fold`], that a prefix of `hit` chunks needs.
pub fn unfold(
    hit: usize,
    chunks: usize,
    ranks: usize,
    windows: &[Option<usize>],
) -> Result<Bitmap> {
    let (mut needed, hit) = (Bitmap::new(size(chunks, ranks, windows)?), hit.min(chunks));
    for (group, window) in windows.iter().enumerate() {
        let first = window.map_or(0, |window| hit.saturating_sub(window));
        needed.set_range((group * chunks + first) * ranks..(group * chunks + hit) * ranks);
    }
    Ok(needed)
}

fn size(chunks: usize, ranks: usize, windows: &[Option<usize>]) -> Result<usize> {
    let (groups, limit) = (windows.len(), Bitmap::MAX_SIZE);
    let size = chunks.checked_mul(ranks).and_then(|bits| bits.checked_mul(groups));
    size.filter(|size| *size <= limit && chunks < limit).ok_or_else(|| {
        let sizes = format!("{groups} groups of {chunks} chunks on {ranks} ranks");
        Error::input(format!("{sizes} are over the limit of {limit} bits"))
    })
}

/// Bit `n + 1` says that chunk `n`, of the group whose bits begin at `base`, lacks a rank.
fn lengths_ending_in_a_gap(found: &Bitmap, base: usize, chunks: usize, ranks: usize) -> Bitmap {
    let mut carry = 0;
    let words = (0..=chunks).step_by(WORD).map(|first| {
        let gaps = gaps(found, base + first * ranks, WORD.min(chunks - first), ranks);
        gaps << 1 | std::mem::replace(&mut carry, gaps >> (WORD - 1))
    });
    Bitmap::from_words(words, chunks + 1)
}

/// Which of `count` chunks, at most a word of them, lack a rank. Bits past `count` are arbitrary.
fn gaps(found: &Bitmap, start: usize, count: usize, ranks: usize) -> u64 {
    let low = |bits: usize| u64::MAX >> (WORD - bits.min(WORD));
    let absent = |at: usize| !found.word_at(start + at);
    match ranks {
        0 => 0,
        1 => absent(0),
        2..=WORD => {
            let (per_word, mask) = (WORD / ranks, low(ranks));
            let each_word = (0..count).step_by(per_word).map(|first| match absent(first * ranks) {
                0 => 0,
                absent => {
                    let lacks = |chunk| u64::from(absent >> (chunk * ranks) & mask != 0) << chunk;
                    (0..per_word).map(lacks).sum::<u64>() << first
                }
            });
            each_word.sum()
        }
        _ => {
            let lacks = |chunk: &usize| {
                let mut words = (0..ranks).step_by(WORD);
                words.any(|rank| absent(chunk * ranks + rank) & low(ranks - rank) != 0)
            };
            (0..count).filter(lacks).map(|chunk| 1 << chunk).sum()
        }
    }
}

/// Makes each set bit the start of a run of `run`, by doubling.
fn smear(words: &mut [u64], run: usize) {
    let mut done = 1;
    while done < run {
        let shift = done.min(run - done);
        let (whole, bits) = (shift / WORD, shift % WORD);
        for to in (whole..words.len()).rev() {
            let below = (to - whole).checked_sub(1).map_or(0, |below| words[below]);
            let pair = u128::from(words[to - whole]) << WORD | u128::from(below);
            words[to] |= (pair << bits >> WORD) as u64;
        }
        done += shift;
    }
}
