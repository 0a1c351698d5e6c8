//! Lossless compression of KV.
//!
//! Of a floating-point value, only the byte with the exponent compresses. So each block is split
//! into planes, one for each byte of a value, and only the planes that gain go through zstd.
//!
//! A compressed payload is the blocks, then any zeros, then a table with an entry for each block:
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | The width of a value, and so the number of planes: 1, 2 or 4 |
//! | 4 for each of 4 planes | Its stored length. A plane of full length is stored as it is |
//!
//! No block grows, so a payload can be decompressed in place, from its last block to its first.

use std::{array, cell::RefCell};

use zstd_safe::{CCtx, CParameter, DCtx, Strategy};

/// With 16-bit values, each plane is one block of zstd's, and all of it stays in a core's cache.
const BLOCK: usize = 256 << 10;
const MAX_WIDTH: usize = 4;
const ENTRY_LEN: usize = 1 + 4 * MAX_WIDTH;
/// What saves less than one byte in this many is not worth decompressing.
const LEAST_GAIN: usize = 32;
/// A block's sample is this many runs of this many bytes.
const SAMPLE_RUNS: usize = 32;
const SAMPLE_RUN: usize = 64;

thread_local! {
    static COMPRESSOR: RefCell<(CCtx<'static>, Vec<u8>)> = (compressor(), vec![0; BLOCK]).into();
    static DECOMPRESSOR: RefCell<(DCtx<'static>, Vec<u8>)> =
        (DCtx::create(), vec![0; BLOCK]).into();
}

/// zstd with matching all but off. KV has no repeats, so only the entropy coder gains anything.
pub fn compressor() -> CCtx<'static> {
    let mut zstd = CCtx::create();
    for parameter in [
        CParameter::CompressionLevel(1),
        CParameter::Strategy(Strategy::ZSTD_fast),
        CParameter::MinMatch(7),
        CParameter::HashLog(6),
    ] {
        // These are all within zstd's bounds, and a refusal would cost only speed.
        let _ = zstd.set_parameter(parameter);
    }
    zstd
}

/// Compresses `payload` into the start of `out`, which is as long, and gives the length. That is a
/// multiple of `step`. It is `None` if the payload does not shrink.
pub fn compress(payload: &[u8], out: &mut [u8], step: usize) -> Option<usize> {
    let mut table = Vec::with_capacity(table_len(payload.len()));
    let mut end = 0;
    COMPRESSOR.with_borrow_mut(|(zstd, scratch)| {
        for block in payload.chunks(BLOCK) {
            let Layout { width, gains } = Layout::of(block);
            let (plane_len, mut lens) = (block.len() / width, [0_u32; MAX_WIDTH]);
            for at in 0..width {
                let room = &mut out[end..][..plane_len];
                let packed = gains[at].then(|| {
                    let plane = &mut scratch[..plane_len];
                    copy_plane(block, width, at, plane);
                    zstd.compress2(room, plane).ok().filter(|len| is_gain(*len, plane_len))
                });
                let len = packed.flatten().unwrap_or_else(|| {
                    copy_plane(block, width, at, room);
                    plane_len
                });
                (lens[at], end) = (len as u32, end + len);
            }
            table.push(width as u8);
            table.extend(lens.map(u32::to_le_bytes).as_flattened());
        }
    });
    let len = (end + table.len()).next_multiple_of(step.max(1));
    is_gain(len, payload.len()).then(|| {
        out[end..len - table.len()].fill(0);
        out[len - table.len()..len].copy_from_slice(&table);
        len
    })
}

/// Decompresses the first `stored` bytes of `buffer` so that they fill all of it. It is `None` if
/// they are not a compressed payload of that length.
pub fn decompress(buffer: &mut [u8], stored: usize) -> Option<()> {
    let table_at = stored.checked_sub(table_len(buffer.len()))?;
    let entries = buffer.get(table_at..stored)?.as_chunks::<ENTRY_LEN>().0.iter();
    let entries: Vec<_> = entries.map(read_entry).collect();
    let mut end: usize = entries.iter().flat_map(|(_, lens)| lens).sum();
    let sizes = buffer.chunks(BLOCK).map(<[u8]>::len);
    let is_valid = |(size, (width, lens)): (usize, &(usize, [usize; MAX_WIDTH]))| {
        matches!(width, 1 | 2 | 4)
            && size.is_multiple_of(*width)
            && (0..).zip(lens).all(|(at, len)| *len <= if at < *width { size / width } else { 0 })
    };
    if end > table_at || !sizes.zip(&entries).all(is_valid) {
        return None;
    }
    DECOMPRESSOR.with_borrow_mut(|(zstd, scratch)| {
        for (number, (width, lens)) in entries.into_iter().enumerate().rev() {
            let start = number * BLOCK;
            let plane_len = BLOCK.min(buffer.len() - start) / width;
            end -= lens.iter().sum::<usize>();
            // Where a plane is stored as it is, if the block will not be written over it.
            let (mut stays_at, mut at) = ([None; MAX_WIDTH], end);
            let rooms = scratch.chunks_mut(plane_len).take(width);
            for ((room, len), stays_at) in rooms.zip(lens).zip(&mut stays_at) {
                let packed = buffer.get(at..at + len)?;
                if len < plane_len {
                    (zstd.decompress(room, packed) == Ok(plane_len)).then_some(())?;
                } else if at + len <= start {
                    *stays_at = Some(at);
                } else {
                    room.copy_from_slice(packed);
                }
                at += len;
            }
            let (before, block) = buffer.split_at_mut(start);
            let plane = |number: usize| match stays_at[number] {
                Some(at) => &before[at..][..plane_len],
                None => &scratch[number * plane_len..][..plane_len],
            };
            interleave(plane, width, &mut block[..width * plane_len]);
        }
        Some(())
    })
}

fn table_len(payload_len: usize) -> usize {
    payload_len.div_ceil(BLOCK) * ENTRY_LEN
}

fn read_entry([width, lens @ ..]: &[u8; ENTRY_LEN]) -> (usize, [usize; MAX_WIDTH]) {
    let len = |at: usize| u32::from_le_bytes(lens.as_chunks().0[at]) as usize;
    (usize::from(*width), array::from_fn(len))
}

fn is_gain(stored: usize, len: usize) -> bool {
    stored < len - len / LEAST_GAIN
}

/// How to compress one block.
struct Layout {
    width: usize,
    /// Whether each plane is worth compressing.
    gains: [bool; MAX_WIDTH],
}

impl Layout {
    /// Judges by a sample, since a caller need not say what its values are. It counts the bytes at
    /// each position modulo 4, and takes the least width at which those counts repeat.
    fn of(block: &[u8]) -> Self {
        let mut counts = [[0_u16; 256]; MAX_WIDTH];
        // An odd number of runs, so that the sample does not meet the same channels in each row.
        let stride = ((block.len() / SAMPLE_RUNS / SAMPLE_RUN) | 1) * SAMPLE_RUN;
        let runs = block.chunks(stride).map(|it| &it[..SAMPLE_RUN.min(it.len())]);
        let mut samples = 0;
        for value in runs.flat_map(|run| run.as_chunks::<MAX_WIDTH>().0) {
            samples += 1;
            counts.iter_mut().zip(value).for_each(|(of, byte)| of[usize::from(*byte)] += 1);
        }
        // The pairs of samples, one from each position, that are equal.
        let equal = |a: usize, b: usize| {
            let pairs =
                counts[a].iter().zip(&counts[b]).map(|(a, b)| u32::from(*a) * u32::from(*b));
            pairs.sum::<u32>() - if a == b { samples } else { 0 }
        };
        // Random bytes are equal in one pair of 256.
        let gains = array::from_fn(|at| equal(at, at) > samples * samples / 128);
        let alike = |a: usize, b: usize| {
            !(gains[a] || gains[b]) || 4 * equal(a, b) >= 3 * equal(a, a).max(equal(b, b))
        };
        let width = match (alike(0, 2) && alike(1, 3), alike(0, 1)) {
            (true, true) => 1,
            (true, false) => 2,
            (false, _) => 4,
        };
        Self { width: if block.len().is_multiple_of(width) { width } else { 1 }, gains }
    }
}

/// Copies the byte at position `at` of each value of `block` to `plane`.
fn copy_plane(block: &[u8], width: usize, at: usize, plane: &mut [u8]) {
    // The compiler vectorises a shift, and not an index into each value.
    let shift = 8 * at;
    match width {
        2 => {
            for (byte, value) in plane.iter_mut().zip(block.as_chunks().0) {
                *byte = (u16::from_le_bytes(*value) >> shift) as u8;
            }
        }
        4 => {
            for (byte, value) in plane.iter_mut().zip(block.as_chunks().0) {
                *byte = (u32::from_le_bytes(*value) >> shift) as u8;
            }
        }
        _ => plane.copy_from_slice(block),
    }
}

/// Fills `block` from its planes, which `plane` gives by their position in a value.
fn interleave<'a>(plane: impl Fn(usize) -> &'a [u8], width: usize, block: &mut [u8]) {
    let pairs = |first| plane(first).iter().zip(plane(first + 1));
    match width {
        2 => {
            for (value, (low, high)) in block.as_chunks_mut().0.iter_mut().zip(pairs(0)) {
                *value = [*low, *high];
            }
        }
        4 => {
            let bytes = pairs(0).zip(pairs(2));
            for (value, ((a, b), (c, d))) in block.as_chunks_mut().0.iter_mut().zip(bytes) {
                *value = [*a, *b, *c, *d];
            }
        }
        _ => block.copy_from_slice(plane(0)),
    }
}
