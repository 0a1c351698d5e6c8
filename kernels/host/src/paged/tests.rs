//! Every way of copying against an indexer of its own, and every refusal.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use fastrand::Rng;

use super::{Axis, Copier, Pages, Refusal, Strides, copier::Tuning, stream::Instructions};

const GUARD: usize = 70;

const fn axis(len: usize, stride: usize) -> Axis {
    Axis { len, stride }
}

#[derive(Debug)]
struct Case {
    allocations: usize,
    offset: usize,
    axes: Vec<Axis>,
    block_axis: usize,
    width: usize,
    block_ids: Vec<u32>,
}

impl Case {
    /// Up to four axes, nested in any order, each dense or padded.
    fn random(rng: &mut Rng) -> Self {
        let width = *rng.choice(&[1, 3, 64, 255, 256, 257, 321, 1024]).unwrap();
        let mut axes = Vec::new();
        let mut span = width;
        for _ in 0..rng.usize(1..=4) {
            let next = axis(rng.usize(1..=4), span + if rng.bool() { 0 } else { rng.usize(..99) });
            span = next.len * next.stride;
            axes.insert(0, next);
        }
        if rng.u8(..4) == 0 {
            rng.shuffle(&mut axes);
        }
        let block_axis = rng.usize(..axes.len());
        let mut block_ids: Vec<_> = (0..axes[block_axis].len as u32).collect();
        if rng.bool() {
            rng.shuffle(&mut block_ids);
        }
        block_ids.truncate(rng.usize(1..=4));
        Self {
            allocations: rng.usize(1..=3),
            offset: rng.usize(..99),
            axes,
            block_axis,
            width,
            block_ids,
        }
    }

    fn strides(&self) -> Strides {
        let (outer, rest) = self.axes.split_at(self.block_axis);
        Strides::new(self.allocations, self.offset, outer, rest[0], &rest[1..], self.width).unwrap()
    }

    /// The allocation and offset of each entry of the chunk, by plain enumeration.
    fn entries(&self) -> Vec<(usize, usize)> {
        let mut entries: Vec<_> = (0..self.allocations).map(|index| (index, self.offset)).collect();
        for (depth, axis) in self.axes.iter().enumerate() {
            let indices: Vec<usize> = match depth == self.block_axis {
                true => self.block_ids.iter().map(|&id| id as usize).collect(),
                false => (0..axis.len).collect(),
            };
            let below =
                |&(a, at): &(usize, usize)| indices.iter().map(move |i| (a, at + i * axis.stride));
            entries = entries.iter().flat_map(below).collect();
        }
        entries
    }

    /// Compares whole allocations, so a stray write to padding, a guard or another block shows.
    fn check(&self, copier: &Copier, rng: &mut Rng) {
        let (strides, entries) = (self.strides(), self.entries());
        let mut guarded = |len: usize| {
            let mut bytes = vec![0; len + 2 * GUARD];
            rng.fill(&mut bytes);
            bytes
        };
        let mut memory: Vec<_> = (0..self.allocations).map(|_| guarded(strides.extent())).collect();
        let len = entries.len() * self.width;
        let (mut gathered, loaded) = (guarded(len), guarded(len));

        let (mut expected_chunk, mut expected_memory) = (gathered.clone(), memory.clone());
        for (index, (allocation, offset)) in entries.into_iter().enumerate() {
            let packed = GUARD + index * self.width..GUARD + (index + 1) * self.width;
            let paged = GUARD + offset..GUARD + offset + self.width;
            expected_chunk[packed.clone()].copy_from_slice(&memory[allocation][paged.clone()]);
            expected_memory[allocation][paged].copy_from_slice(&loaded[packed]);
        }

        let inside = memory.iter_mut().map(|bytes| &mut bytes[GUARD..][..strides.extent()]);
        let mut pages = Pages::new(strides.clone(), inside).unwrap();
        copier.gather(&pages, &self.block_ids, &mut gathered[GUARD..][..len]).unwrap().finish();
        copier.scatter(&mut pages, &self.block_ids, &loaded[GUARD..][..len]).unwrap().finish();
        assert!(gathered == expected_chunk, "gather of {self:?} by {copier:?}");
        assert!(memory == expected_memory, "scatter of {self:?} by {copier:?}");
    }
}

#[test]
fn every_instruction_set_copies_any_strides_exactly_on_one_thread_or_several() {
    let mut rng = Rng::with_seed(1);
    for instructions in Instructions::available() {
        for threads in [1, 3] {
            let mut copier = Copier::new(threads).unwrap();
            copier.instructions = instructions;
            // Odd and tiny, so that pieces and steps end in the midst of runs.
            copier.tuning = Tuning { stream_from: 0, thread_from: 100, piece: 701, step: 2003 };
            (0..300).for_each(|_| Case::random(&mut rng).check(&copier, &mut rng));
        }
    }
}

#[test]
fn the_real_tuning_copies_small_and_large_chunks_exactly() {
    let (copier, mut rng) = (Copier::new(2).unwrap(), Rng::with_seed(2));
    for width in [1001, 100_003, 1_500_007] {
        let (axes, block_ids) = (vec![axis(4, width + 5)], vec![3, 0, 1]);
        Case { allocations: 2, offset: 1, axes, block_axis: 0, width, block_ids }
            .check(&copier, &mut rng);
    }
}

#[test]
fn adjacent_pages_merge_within_an_allocation_but_never_over_padding() {
    let runs = |block_stride, block_ids| -> Vec<_> {
        let strides = Strides::new(2, 0, &[], axis(8, block_stride), &[axis(2, 5)], 5).unwrap();
        strides.runs(block_ids).unwrap().map(|run| (run.allocation, run.offset, run.len)).collect()
    };
    assert_eq!(runs(10, &[4, 5, 6, 3]), [(0, 40, 30), (0, 30, 10), (1, 40, 30), (1, 30, 10)]);
    assert_eq!(runs(11, &[0, 1]), [(0, 0, 10), (0, 11, 10), (1, 0, 10), (1, 11, 10)]);
    assert_eq!(runs(10, &[]), []);
}

#[test]
fn offsets_past_four_gibibytes_keep_all_their_bits() {
    let strides = Strides::new(1, 7, &[], axis(1 << 20, 1 << 20), &[], 16).unwrap();
    let run = strides.runs(&[(1 << 20) - 1]).unwrap().next().unwrap();
    assert_eq!(run.offset, (1 << 40) - (1 << 20) + 7);
    assert_eq!(strides.extent(), run.offset + 16);
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Refusal>, words: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn strides_that_overlap_overflow_or_hold_nothing_are_refused() {
    let new = |offset, outer, blocks, width| Strides::new(1, offset, &[outer], blocks, &[], width);
    assert_refused(new(0, axis(1, 0), axis(4, 64), 128), "128 bytes overlap at a stride of 64");
    assert_refused(new(0, axis(2, 30), axis(4, 10), 10), "40 bytes overlap at a stride of 30");
    assert_refused(new(0, axis(2, 0), axis(4, 10), 10), "overlap at a stride of 0");
    assert_refused(new(0, axis(0, 40), axis(4, 10), 10), "no size may be 0");
    assert_refused(new(0, axis(3, usize::MAX / 2 + 1), axis(4, 10), 10), "address space");
    assert_refused(new(usize::MAX - 39, axis(1, 0), axis(4, 10), 10), "address space");
    assert_refused(Strides::new(usize::MAX, 0, &[], axis(1, 2), &[], 2), "address space");
}

#[test]
fn allocations_that_are_short_miscounted_or_overlapping_are_refused() {
    let strides = || Strides::new(2, 1, &[], axis(3, 4), &[], 2).unwrap();
    let mut bytes = [0; 22];
    assert_refused(Pages::new(strides(), [&mut bytes[..]]), "has 2 allocations, but 1 were given");
    assert_refused(
        Pages::new(strides(), bytes.chunks_mut(12)),
        "allocation 1 has 10 bytes, but the layout reaches to 11",
    );
    assert!(Pages::new(strides(), bytes.chunks_mut(11)).is_ok());
    let views = [NonNull::from(&mut bytes[10..]), NonNull::from(&mut bytes[..])];
    // SAFETY: nothing is copied.
    assert_refused(unsafe { Pages::from_raw(strides(), views) }, "1 and 0 overlap: they start 10");
}

#[test]
fn wrong_blocks_and_lengths_are_refused_before_anything_is_copied() {
    let (copier, mut bytes) = (Copier::new(1).unwrap(), *b"abcdef");
    let strides = Strides::new(1, 0, &[], axis(3, 2), &[], 2).unwrap();
    let mut pages = Pages::new(strides, [&mut bytes[..]]).unwrap();
    let mut chunk = [0; 6];
    assert_refused(
        copier.gather(&pages, &[0, 3, 1], &mut chunk),
        "block id 3, at index 1, is past",
    );
    assert_refused(
        copier.scatter(&mut pages, &[0, 1, u32::MAX], &chunk),
        "the memory has 3 blocks",
    );
    assert_refused(copier.scatter(&mut pages, &[2, 0, 2], &chunk), "block id 2 is named twice");
    assert_refused(copier.scatter(&mut pages, &[0, 1], &chunk), "6 bytes, but 2 blocks have 4");
    copier.gather(&pages, &[2, 0, 2], &mut chunk).unwrap().finish();
    assert_eq!((&chunk, &bytes), (b"efabef", b"abcdef"));
}
