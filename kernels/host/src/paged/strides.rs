//! Where each byte of a chunk is in paged memory. Only arithmetic: it holds for any device.

use std::{iter, ops::Range};

use super::Refusal;

/// One dimension within an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// How many entries it has.
    pub len: usize,
    /// The bytes from one entry's start to the next one's.
    pub stride: usize,
}

/// Bytes that are adjacent both in a chunk and in an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Where they start in the chunk.
    pub position: usize,
    /// The index of the allocation.
    pub allocation: usize,
    /// Where they start in the allocation.
    pub offset: usize,
    /// How many there are.
    pub len: usize,
}

/// Allocations of one shape, each a strided array with an axis of blocks.
///
/// A chunk is the array `[allocation, outer.., block, inner.., width]` without padding, in which
/// the block axis has only the chosen blocks. No two of its bytes share an address, as long as no
/// block is chosen twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strides {
    allocations: usize,
    offset: usize,
    outer: Vec<Axis>,
    blocks: Axis,
    /// Without the innermost axes that have no padding. Those are part of `width`.
    inner: Vec<Axis>,
    width: usize,
    extent: usize,
    block_bytes: usize,
}

impl Strides {
    /// An array that starts `offset` bytes into each allocation, of entries of `width` bytes.
    ///
    /// Strides may come in any order, but each must step over all that the smaller ones span.
    pub fn new(
        allocations: usize,
        offset: usize,
        outer: &[Axis],
        blocks: Axis,
        inner: &[Axis],
        mut width: usize,
    ) -> Result<Self, Refusal> {
        let axes: Vec<Axis> = [outer, &[blocks], inner].concat();
        let lens = || iter::once(allocations).chain(axes.iter().map(|a| a.len)).chain([width]);
        let refuse = |problem: &str| {
            let strides: Vec<_> = axes.iter().map(|axis| axis.stride).collect();
            let lens: Vec<_> = lens().collect();
            Refusal(format!(
                "sizes {lens:?} with strides {strides:?} at offset {offset}: {problem}"
            ))
        };
        if lens().any(|len| len == 0) {
            return Err(refuse("no size may be 0"));
        }
        let too_large = || refuse("that is more than the address space");

        let mut nested: Vec<_> = axes.iter().filter(|axis| axis.len > 1).collect();
        nested.sort_by_key(|axis| axis.stride);
        let mut span = width;
        for &Axis { len, stride } in nested {
            if stride < span {
                return Err(refuse(&format!(
                    "entries of {span} bytes overlap at a stride of {stride}; strides are in bytes"
                )));
            }
            let last = (len - 1).checked_mul(stride);
            span = last.and_then(|last| last.checked_add(span)).ok_or_else(too_large)?;
        }
        let extent = span.checked_add(offset).ok_or_else(too_large)?;
        let block_bytes =
            lens().try_fold(1, usize::checked_mul).ok_or_else(too_large)? / blocks.len;

        let moving = |axes: &[Axis]| axes.iter().copied().filter(|axis| axis.len > 1).collect();
        let (outer, mut inner): (Vec<_>, Vec<_>) = (moving(outer), moving(inner));
        while let Some(dense) = inner.pop_if(|axis| axis.stride == width) {
            width *= dense.len;
        }
        Ok(Self { allocations, offset, outer, blocks, inner, width, extent, block_bytes })
    }

    /// How many allocations there are.
    pub fn allocations(&self) -> usize {
        self.allocations
    }

    /// The least length of each allocation.
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// How many blocks there are.
    pub fn blocks(&self) -> usize {
        self.blocks.len
    }

    /// The bytes that one block takes in a chunk, over all allocations.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// Where each run of the block axis starts within an allocation, in a chunk's order.
    ///
    /// Every piece of [`width`](Self::width) bytes starts at the sum of a row, a multiple of the
    /// [block's stride](Self::block_stride), and one of the [`pieces`](Self::pieces).
    pub fn rows(&self) -> impl ExactSizeIterator<Item = usize> {
        offsets(&self.outer).map(|offset| self.offset + offset)
    }

    /// The bytes from one block's start to the next one's.
    pub fn block_stride(&self) -> usize {
        self.blocks.stride
    }

    /// Where each piece starts within one block of one row, in a chunk's order.
    pub fn pieces(&self) -> impl ExactSizeIterator<Item = usize> {
        offsets(&self.inner)
    }

    /// The bytes of a piece, which are adjacent whichever blocks are chosen.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Refuses allocations, each an address and a length, that are too few, too many or too short,
    /// or that overlap.
    pub fn check_allocations(&self, spans: &[(usize, usize)]) -> Result<(), Refusal> {
        let (given, wanted, extent) = (spans.len(), self.allocations, self.extent);
        if given != wanted {
            return Err(Refusal(format!(
                "the layout has {wanted} allocations, but {given} were given"
            )));
        }
        if let Some((index, (_, len))) = spans.iter().enumerate().find(|(_, it)| it.1 < extent) {
            return Err(Refusal(format!(
                "allocation {index} has {len} bytes, but the layout reaches to {extent}"
            )));
        }
        let mut sorted: Vec<_> = spans.iter().map(|&(start, _)| start).zip(0_usize..).collect();
        sorted.sort_unstable();
        match sorted.array_windows().find(|[(low, _), (high, _)]| high - low < extent) {
            None => Ok(()),
            Some([(low, first), (high, second)]) => Err(Refusal(format!(
                "allocations {first} and {second} overlap: they start {} bytes apart, and the \
                 layout reaches to {extent}; give interleaved layers as one allocation with a \
                 layer axis",
                high - low
            ))),
        }
    }

    /// Refuses blocks that cannot be read: those past the end.
    pub fn check_source(&self, block_ids: &[u32]) -> Result<(), Refusal> {
        let blocks = self.blocks();
        match block_ids.iter().enumerate().find(|&(_, &id)| id as usize >= blocks) {
            None => Ok(()),
            Some((index, id)) => Err(Refusal(format!(
                "block id {id}, at index {index}, is past the end: the memory has {blocks} blocks"
            ))),
        }
    }

    /// Refuses blocks that cannot be written: those past the end, and any that is named twice.
    pub fn check_destination(&self, block_ids: &[u32]) -> Result<(), Refusal> {
        self.check_source(block_ids)?;
        if block_ids.is_sorted_by(|a, b| a < b) {
            return Ok(());
        }
        let mut sorted = block_ids.to_vec();
        sorted.sort_unstable();
        match sorted.array_windows().find(|[a, b]| a == b) {
            None => Ok(()),
            Some([id, _]) => Err(Refusal(format!(
                "block id {id} is named twice as a destination; one would overwrite the other"
            ))),
        }
    }

    /// The longest runs that make up the chunk of these blocks, in order.
    pub fn runs(&self, block_ids: &[u32]) -> Result<impl Iterator<Item = Run>, Refusal> {
        self.check_source(block_ids)?;
        Ok(self.runs_within(block_ids, 0..self.chunk_bytes(block_ids)?))
    }

    pub(super) fn chunk_bytes(&self, block_ids: &[u32]) -> Result<usize, Refusal> {
        let (count, each) = (block_ids.len(), self.block_bytes);
        count.checked_mul(each).ok_or_else(|| {
            Refusal(format!("{count} blocks of {each} bytes are more than the address space"))
        })
    }

    /// The runs of a part of the chunk. With checked ids and a part within
    /// [`chunk_bytes`](Self::chunk_bytes), each ends within [`extent`](Self::extent).
    pub(super) fn runs_within(
        &self,
        block_ids: &[u32],
        mut part: Range<usize>,
    ) -> impl Iterator<Item = Run> {
        let mut pieces = iter::from_fn(move || {
            let piece = (!part.is_empty()).then(|| self.locate(block_ids, &part))?;
            part.start += piece.len;
            Some(piece)
        })
        .peekable();
        iter::from_fn(move || {
            let mut run = pieces.next()?;
            while let Some(next) = pieces.next_if(|next| {
                next.allocation == run.allocation && next.offset == run.offset + run.len
            }) {
                run.len += next.len;
            }
            Some(run)
        })
    }

    /// The start of `part`, up to the end of its entry.
    fn locate(&self, block_ids: &[u32], part: &Range<usize>) -> Run {
        // A position is a number whose digits are the indices, innermost first.
        let mut rest = part.start;
        let mut digit = |base: usize| {
            let digit = rest % base;
            rest /= base;
            digit
        };
        let skipped = digit(self.width);
        let mut offset = self.offset + skipped;
        offset += self.inner.iter().rev().map(|a| digit(a.len) * a.stride).sum::<usize>();
        offset += block_ids[digit(block_ids.len())] as usize * self.blocks.stride;
        offset += self.outer.iter().rev().map(|a| digit(a.len) * a.stride).sum::<usize>();
        let len = part.len().min(self.width - skipped);
        Run { position: part.start, allocation: rest, offset, len }
    }
}

/// Where each entry of an array with these axes starts.
fn offsets(axes: &[Axis]) -> impl ExactSizeIterator<Item = usize> {
    (0..axes.iter().map(|axis| axis.len).product()).map(|entry: usize| {
        let step =
            |(rest, sum), axis: &Axis| (rest / axis.len, sum + rest % axis.len * axis.stride);
        axes.iter().rev().fold((entry, 0), step).1
    })
}
