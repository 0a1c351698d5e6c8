//! Payloads through `compress` and `decompress`.

use fastrand::Rng;
use kvrack_chunk::compression::{compress, decompress};

use crate::rig::{BLOCK, noise, values};

/// The length of a block's entry in the table.
const ENTRY: usize = 17;

fn packed(payload: &[u8], step: usize) -> Option<Vec<u8>> {
    let mut out = vec![0xee; payload.len()];
    let len = compress(payload, &mut out, step)?;
    Some(out[..len].to_vec())
}

fn unpacked(packed: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut buffer = packed.to_vec();
    buffer.resize(len, 0xee);
    decompress(&mut buffer, packed.len()).map(|()| buffer)
}

/// Checks the round trip, and gives each block's width and the stored lengths of its planes.
fn table_of(payload: &[u8]) -> Vec<(usize, [usize; 4])> {
    let packed = packed(payload, 1).unwrap();
    assert!(unpacked(&packed, payload.len()).unwrap() == payload);
    let table = packed[packed.len() - payload.len().div_ceil(BLOCK) * ENTRY..].chunks(ENTRY);
    let len = |entry: &[u8], at: usize| u32::from_le_bytes(entry[1..].as_chunks().0[at]) as usize;
    table.map(|entry| (entry[0].into(), [0, 1, 2, 3].map(|at| len(entry, at)))).collect()
}

#[test]
fn sampling_finds_the_width_and_only_the_plane_that_gains_is_compressed() {
    for width in [1, 2, 4] {
        for (seed, len) in (0..).zip([4096, 10_000, 100_000, BLOCK]) {
            let [(found, lens)] = table_of(&values(width, len, seed))[..] else { panic!() };
            let plane = len / width;
            assert_eq!(found, width, "{len} bytes");
            assert!(lens[..width - 1].iter().all(|it| *it == plane), "{lens:?}");
            assert!(lens[width - 1] < plane / 2, "{lens:?}");
        }
    }
}

#[test]
fn each_block_has_its_own_width() {
    let blocks = [values(2, BLOCK, 1), noise(BLOCK, 2), values(4, BLOCK, 3), values(1, 5001, 4)];
    let table = table_of(&blocks.concat());
    assert_eq!(table.iter().map(|(width, _)| *width).collect::<Vec<_>>(), [2, 1, 4, 1]);
    assert_eq!(table[1].1, [BLOCK, 0, 0, 0]);
}

#[test]
fn values_that_start_at_any_offset_compress_as_well() {
    for (width, offset) in [(2, 1), (4, 1), (4, 2), (4, 3)] {
        let [(found, lens)] = table_of(&values(width, 40_004, 1)[offset..][..40_000])[..] else {
            panic!()
        };
        assert_eq!(found, width);
        assert!(lens[width - 1 - offset] < 20_000 / width, "{lens:?}");
    }
}

#[test]
fn every_length_around_the_end_of_a_block_comes_back() {
    for width in [1, 2, 4] {
        let payload = values(width, 2 * BLOCK + 5, 1);
        for len in 2 * BLOCK - 5..=2 * BLOCK + 5 {
            assert_eq!(table_of(&payload[..len]).len(), len.div_ceil(BLOCK));
        }
    }
}

#[test]
fn a_short_payload_comes_back_or_is_left_as_it_is() {
    for payload in [vec![0; 600], values(1, 600, 1), values(2, 600, 2)] {
        for len in 0..=600 {
            match packed(&payload[..len], 1) {
                Some(packed) => assert_eq!(unpacked(&packed, len).unwrap(), payload[..len]),
                None => assert!(len < 400 || len % 2 == 1, "{len} bytes did not shrink"),
            }
        }
    }
}

#[test]
fn what_gains_little_or_nothing_is_not_compressed() {
    for len in [1, 17, 4096, BLOCK, 2 * BLOCK + 1] {
        assert_eq!(packed(&noise(len, 1), 1), None);
    }
    let ending_in_zeros = |len| packed(&[noise(BLOCK, 1), vec![0; len]].concat(), 1).is_some();
    assert_eq!([BLOCK / 64, BLOCK / 16].map(ending_in_zeros), [false, true]);
}

#[test]
fn a_block_that_its_sample_misjudges_is_stored_as_it_is() {
    let mut misleading = noise(BLOCK, 1);
    // The sample is the first 64 of each 129 * 64 bytes.
    misleading.chunks_mut(129 * 64).for_each(|part| part[..64].fill(0));
    assert_eq!(table_of(&[misleading, vec![0; BLOCK]].concat())[0], (1, [BLOCK, 0, 0, 0]));
}

#[test]
fn the_length_is_rounded_up_to_the_step_with_zeros_before_the_table() {
    let payload = values(2, 10_000, 1);
    let (tight, padded) = (packed(&payload, 1).unwrap(), packed(&payload, 4000).unwrap());
    let (blocks, table) = tight.split_at(tight.len() - ENTRY);
    assert_eq!(padded, [blocks, &vec![0; 8000 - tight.len()], table].concat());
    assert_eq!(packed(&payload, 5000), None);
}

/// Blocks that barely shrink overlap the place that they are decompressed to, and others do not.
#[test]
fn any_mix_of_data_comes_back_in_place() {
    let mut random = Rng::with_seed(1);
    let compresses = |seed: &u64| {
        let parts = (0..random.usize(1..8)).map(|_| {
            let len = [random.usize(..BLOCK), random.usize(..BLOCK) * 4, BLOCK][random.usize(..3)];
            match random.usize(..5) {
                0 => noise(len, *seed),
                1 => vec![*seed as u8; len],
                kind => values(1 << (kind - 2), len, *seed),
            }
        });
        let payload = parts.collect::<Vec<_>>().concat();
        let Some(packed) = packed(&payload, random.usize(..10_000)) else { return false };
        assert!(unpacked(&packed, payload.len()).unwrap() == payload, "seed {seed}");
        true
    };
    assert!((0..100).filter(compresses).count() > 80);
}

#[test]
fn a_table_that_does_not_describe_the_payload_is_refused() {
    let (len, good) = (4002, packed(&values(2, 4002, 1), 500).unwrap());
    let blocks = &good[..good.len() - ENTRY];
    let high = table_of(&values(2, len, 1))[0].1[1] as u32;
    let with_entry = |width: u8, lens: [u32; 4]| {
        unpacked(&[blocks, &[width], lens.map(u32::to_le_bytes).as_flattened()].concat(), len)
    };
    assert!(with_entry(2, [2001, high, 0, 0]).is_some());
    for (width, lens) in [
        (0, [0; 4]),
        (3, [1334, 1334, 0, 0]),
        (4, [1000, 1000, 0, 0]),
        (1, [2001, high, 0, 0]),
        (2, [2002, high, 0, 0]),
        (2, [2001, high - 1, 0, 0]),
        (2, [2001, high + 1, 0, 0]),
        (2, [2001, high, 1, 0]),
        (2, [2001, 0, 0, 0]),
        (2, [2001, 2001, 0, 0]),
        (2, [u32::MAX; 4]),
    ] {
        assert_eq!(with_entry(width, lens), None, "{width}, {lens:?}");
    }
    assert_eq!(unpacked(&good, len + 2), None);
    assert_eq!(unpacked(&good[..ENTRY - 1], len), None);
    assert_eq!(decompress(&mut good.clone(), good.len() + 1), None);
}
