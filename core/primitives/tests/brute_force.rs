//! Seeded comparisons with the plainest way to say the same.
#![cfg(test)]

use fastrand::Rng;
use kvrack_primitives::{Bitmap, ParallelPatternMatcher, RangePatternMatcher, fold, unfold};

/// Each bit is clear with a chance of one in `odds`.
fn random_bits(random: &mut Rng, size: usize, odds: u32) -> (Bitmap, Vec<bool>) {
    let bits: Vec<_> = (0..size).map(|_| random.u32(..odds) > 0).collect();
    let mut bitmap = Bitmap::new(size);
    bitmap.extend((0..size + 70).filter(|index| bits.get(*index).is_none_or(|bit| *bit)));
    (bitmap, bits)
}

fn assert_same(bitmap: &Bitmap, bits: &[bool]) {
    let set: Vec<_> = (0..bits.len()).filter(|index| bits[*index]).collect();
    let leading = |value| bits.iter().take_while(|bit| **bit == value).count();
    assert_eq!(
        bitmap.to_string(),
        bits.iter().map(|bit| if *bit { '1' } else { '0' }).collect::<String>()
    );
    assert_eq!(bitmap.indices().collect::<Vec<_>>(), set);
    assert_eq!((bitmap.popcount(), bitmap.highest_set_bit()), (set.len(), set.last().copied()));
    assert_eq!(
        (bitmap.count_leading_zeros(), bitmap.count_leading_ones()),
        (leading(false), leading(true))
    );
    assert!(
        bitmap.gather(&(0..100).collect::<Vec<_>>()).eq(set.iter().filter(|index| **index < 100))
    );
}

#[test]
fn a_bitmap_is_a_list_of_booleans() {
    let mut random = Rng::with_seed(1);
    for size in (0..200).chain(0..200) {
        let (odds, other_size) = (random.choice([1, 2, 200]).unwrap(), random.usize(..200));
        let (mut bitmap, mut bits) = random_bits(&mut random, size, odds);
        let (other, other_bits) = random_bits(&mut random, other_size, 2);
        let pairs = || bits.iter().zip(&other_bits);
        assert_same(&(&bitmap & &other), &pairs().map(|(a, b)| a & b).collect::<Vec<_>>());
        assert_same(&(&bitmap | &other), &pairs().map(|(a, b)| a | b).collect::<Vec<_>>());
        assert_same(&!&bitmap, &bits.iter().map(|bit| !bit).collect::<Vec<_>>());

        let (range, cleared) = (random.usize(..220)..random.usize(..220), random.usize(..220));
        bitmap.set_range(range.clone());
        bitmap.clear(cleared);
        for (index, bit) in bits.iter_mut().enumerate() {
            *bit = (*bit || range.contains(&index)) && index != cleared;
        }
        assert_same(&bitmap, &bits);
    }
}

#[test]
fn a_length_is_servable_exactly_when_all_that_it_needs_is_found() {
    let mut random = Rng::with_seed(2);
    for _ in 0..400 {
        let ranks: usize = random.choice([0, 1, 1, 2, 3, 4, 8, 33, 64, 65, 130]).unwrap();
        let chunks = random.usize(..if ranks > 8 { 70 } else { 200 });
        let window = |random: &mut Rng| {
            random.choice([None, Some(0), Some(1), Some(3), Some(70), Some(129)]).unwrap()
        };
        let windows: Vec<_> = (0..random.usize(..4)).map(|_| window(&mut random)).collect();
        let (size, odds) =
            (windows.len() * chunks * ranks, random.u32(2..100 * ranks.max(1) as u32));
        let given = (size + random.usize(..20)).saturating_sub(10);
        let (found, bits) = random_bits(&mut random, given, odds);

        let needs = |hit: usize, group: usize, chunk: usize| {
            chunk < hit && windows[group].is_none_or(|window| chunk + window >= hit)
        };
        let is_absent =
            |at: &usize| (0..ranks).any(|rank| bits.get(at * ranks + rank) != Some(&true));
        let absent: Vec<_> = (0..windows.len() * chunks).filter(is_absent).collect();
        let servable = |hit| !absent.iter().any(|at| needs(hit, at / chunks, at % chunks));
        assert_same(
            &fold(&found, chunks, ranks, &windows).unwrap(),
            &(0..=chunks).map(servable).collect::<Vec<_>>(),
        );

        let hit = random.usize(..chunks + 3);
        let needed = |bit| needs(hit.min(chunks), bit / ranks / chunks, bit / ranks % chunks);
        assert_same(
            &unfold(hit, chunks, ranks, &windows).unwrap(),
            &(0..size).map(needed).collect::<Vec<_>>(),
        );
    }
}

#[test]
fn matchers_find_what_trying_every_position_finds() {
    let mut random = Rng::with_seed(3);
    for _ in 0..3000 {
        let (kinds, len) = (random.choice([1, 2, 3, 40]).unwrap(), random.usize(..150));
        let mut tokens = |len| (0..len).map(|_| random.i32(-1..kinds - 1)).collect::<Vec<_>>();
        let (data, start, end) = (tokens(len), tokens(1 + len % 5), tokens(1 + len % 2));
        let starts = |pattern: &[i32], from| {
            (from..len).filter(|at| data[*at..].starts_with(pattern)).collect::<Vec<_>>()
        };
        assert!(ParallelPatternMatcher::new(&start).unwrap().matches(&data).eq(starts(&start, 0)));

        let (mut spans, mut from) = (Vec::new(), 0);
        while let Some(&first) = starts(&start, from).first()
            && let Some(&last) = starts(&end, first + start.len()).first()
        {
            from = last + end.len();
            spans.push(first..from);
        }
        assert!(RangePatternMatcher::new(&start, &end).unwrap().matches(&data).eq(spans));
    }
}
