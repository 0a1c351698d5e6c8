//! From which chunks are there to which prefixes can be served, and back.
//!
//! Both sides have a bit for each group, chunk and rank, at `(group * chunks + chunk) * ranks +
//! rank`. A group's window is how many chunks before a prefix's end it needs; `None` is all.

use crate::Bitmap;

/// Bit `n` of the result says that every group has, on all its ranks, what a prefix of `n` chunks
/// needs. Bit 0 is always set, and there can be gaps.
pub fn fold(found: &Bitmap, chunks: usize, ranks: usize, windows: &[Option<usize>]) -> Bitmap {
    let mut servable = Bitmap::new(chunks + 1);
    servable.set_range(0..chunks + 1);
    for (group, window) in windows.iter().enumerate() {
        let (base, mut from) = (group * chunks * ranks, 0);
        while let Some(missing) = (found.next_clear(base + from * ranks) - base).checked_div(ranks)
            && missing < chunks
        {
            let spoilt = window.unwrap_or(chunks).min(chunks - missing);
            servable.clear_range(missing + 1..missing + 1 + spoilt);
            from = if missing + spoilt == chunks { chunks } else { missing + 1 };
        }
    }
    servable
}

/// The bits that a prefix of `hit` chunks needs.
pub fn unfold(hit: usize, chunks: usize, ranks: usize, windows: &[Option<usize>]) -> Bitmap {
    let (mut needed, hit) = (Bitmap::new(windows.len() * chunks * ranks), hit.min(chunks));
    for (group, window) in windows.iter().enumerate() {
        let first = window.map_or(0, |window| hit.saturating_sub(window));
        needed.set_range((group * chunks + first) * ranks..(group * chunks + hit) * ranks);
    }
    needed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_servable_exactly_when_all_that_it_needs_is_found() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..300 {
            let (chunks, ranks, odds) =
                (random.usize(..90), random.usize(1..5), random.u32(2..300));
            let windows: Vec<_> = (0..random.usize(1..4))
                .map(|_| Some(random.usize(..9)).filter(|it| *it > 0))
                .collect();
            let size = windows.len() * chunks * ranks;
            let mut found = Bitmap::new(size);
            (0..size).filter(|_| random.u32(..odds) > 0).for_each(|bit| found.set(bit));

            let servable = fold(&found, chunks, ranks, &windows);
            for hit in 0..=chunks {
                let needs = |bit: &usize| {
                    let (group, chunk) = (bit / ranks / chunks, bit / ranks % chunks);
                    chunk < hit && windows[group].is_none_or(|window| chunk + window >= hit)
                };
                let needed = unfold(hit, chunks, ranks, &windows);
                assert!((0..size).all(|bit| needed.test(bit) == needs(&bit)));
                assert_eq!(servable.test(hit), (0..size).filter(needs).all(|bit| found.test(bit)));
            }
            assert_eq!(servable.highest_set_bit(), (0..=chunks).rfind(|hit| servable.test(*hit)));
        }
    }
}
