//! From the shapes and strides of an engine's tensors to a layout.
#![allow(unsafe_code)]

use std::{cmp::Reverse, collections::BTreeSet};

use kvrack::{Error, Layout, PagedMemory, Result};

use crate::tensor::{Axis, Tensor, check_one_place};

/// For the axes besides layers, blocks and content. What an axis means is unknown here.
const SPARE_LETTERS: &str = "KPHN";

/// Tensors of one shape, each with an axis that block ids index.
///
/// A chunk has the tensors in their order, and within each the axes in the order of their strides,
/// so that a page is copied in runs as long as its memory allows.
pub(crate) struct Paged {
    pub(crate) layout: Layout,
    /// For the namespace: all that decides where an element is in a chunk, and nothing else. So
    /// padding, the number of blocks and the split into allocations are not in it.
    pub(crate) name: String,
    /// Where each allocation starts.
    pub(crate) starts: Vec<usize>,
    tensors: Vec<Tensor>,
}

impl Paged {
    /// A chunk is `chunk_blocks` blocks. Tensors may be views that interleave in one allocation.
    pub(crate) fn new(
        tensors: Vec<Tensor>,
        block_axis: usize,
        chunk_blocks: usize,
    ) -> Result<Self> {
        check_one_place(&tensors, "tensor")?;
        let first = check_alike(&tensors, block_axis)?;
        let mut order: Vec<_> = (0..first.axes.len()).collect();
        order.retain(|&axis| axis == block_axis || first.axes[axis].len != 1);
        order.sort_by_key(|&axis| Reverse(first.axes[axis].stride));
        let name = name(&tensors, &order, block_axis, chunk_blocks);

        let mut width = first.item_bytes;
        let dense =
            |axis: usize, width| axis != block_axis && first.axes[axis].stride == width as isize;
        while let Some(axis) = order.pop_if(|axis| dense(*axis, width)) {
            width *= first.axes[axis].len;
        }
        let mut spare = SPARE_LETTERS.chars();
        let letter = |&axis| if axis == block_axis { Some('B') } else { spare.next() };
        let letters: String = order.iter().map(letter).collect::<Option<_>>().ok_or_else(|| {
            Error::input("the tensors have gaps along more than four axes; give denser ones")
        })?;
        let mut sizes = vec![tensors.len()];
        sizes.extend(order.iter().map(|&axis| first.axes[axis].len).chain([width]));
        let mut strides: Vec<_> = order.iter().map(|&it| first.axes[it].stride as usize).collect();

        let mut starts: Vec<_> = tensors.iter().map(|tensor| tensor.address).collect();
        let order = match interleaving(&starts, first.extent())? {
            Some(step) => {
                strides.insert(0, step);
                starts.truncate(1);
                format!("L{letters}C")
            }
            None => format!("L|{letters}C"),
        };
        let layout = Layout::strided(&order, &sizes, &strides, 0, chunk_blocks)?;
        Ok(Self { layout, name, starts, tensors })
    }

    /// Refuses tensors that a load may not write.
    pub(crate) fn check_writable(&self) -> Result<()> {
        match self.tensors.iter().position(|tensor| !tensor.writable) {
            None => Ok(()),
            Some(index) => {
                Err(Error::input(format!("tensor {index} is read-only; load into writable ones")))
            }
        }
    }

    /// On a device, its transfers follow what the tensors' streams have been given so far.
    ///
    /// # Safety
    ///
    /// This is the thread that described the tensors. The result is dropped before `self`, and is
    /// loaded into only after [`check_writable`](Self::check_writable). While a transfer runs, the
    /// engine does not write the blocks that it names, or read those that it loads.
    pub(crate) unsafe fn memory<'a>(&self) -> Result<PagedMemory<'a>> {
        // SAFETY: the layout reaches just the elements of the tensors, which `self` keeps
        // allocated. The rest is the caller's promise.
        unsafe { memory_of(&self.tensors, &self.layout, &self.starts) }
    }
}

/// Gives the first tensor.
fn check_alike(tensors: &[Tensor], block_axis: usize) -> Result<&Tensor> {
    let refuse = |message| Err(Error::input(message));
    let Some(first) = tensors.first() else {
        return refuse("there is no tensor; give one, or one for each layer".into());
    };
    if block_axis >= first.axes.len() {
        let axes = first.axes.len();
        return refuse(format!("block_axis is {block_axis}, and the tensors have {axes} axes"));
    }
    if first.axes.iter().any(|axis| axis.len == 0 || axis.stride < 0) {
        return refuse(format!("the tensors are empty or reversed: {}", describe(first)));
    }
    // The stride of an axis with one entry means nothing.
    let key = |axis: &Axis| (axis.len, if axis.len > 1 { axis.stride } else { 0 });
    let differs = |other: &Tensor| {
        other.item_bytes != first.item_bytes
            || other.axes.iter().map(key).ne(first.axes.iter().map(key))
    };
    match tensors.iter().position(differs) {
        None => Ok(first),
        Some(index) => refuse(format!(
            "tensor {index} has {}, and tensor 0 has {}; give each kind a cache of its own",
            describe(&tensors[index]),
            describe(first)
        )),
    }
}

fn describe(tensor: &Tensor) -> String {
    let (shape, strides): (Vec<_>, Vec<_>) = tensor.axes.iter().map(|a| (a.len, a.stride)).unzip();
    format!("shape {shape:?} with byte strides {strides:?}")
}

/// Such as `32 x [2, B16, 16, 8, 128] x 2 in order [0, 1, 3, 2, 4]`. It is part of every key, so
/// any change to it turns all stored chunks into misses.
fn name(tensors: &[Tensor], order: &[usize], block_axis: usize, chunk_blocks: usize) -> String {
    let size = |(index, axis): (usize, &Axis)| match index == block_axis {
        true => format!("B{chunk_blocks}"),
        false => axis.len.to_string(),
    };
    let (count, first) = (tensors.len(), &tensors[0]);
    let shape = first.axes.iter().enumerate().map(size).collect::<Vec<_>>().join(", ");
    format!("{count} x [{shape}] x {} in order {order:?}", first.item_bytes)
}

/// The step from each tensor to the next, if they reach into one another.
fn interleaving(starts: &[usize], extent: usize) -> Result<Option<usize>> {
    let mut sorted = starts.to_vec();
    sorted.sort_unstable();
    if sorted.array_windows().all(|[low, high]| high - low >= extent) {
        return Ok(None);
    }
    let step = sorted[1] - sorted[0];
    match step > 0 && starts.array_windows().all(|[this, next]| this + step == *next) {
        true => Ok(Some(step)),
        false => Err(Error::input(
            "the tensors overlap; views that interleave in one allocation must be evenly spaced, \
             and in the order of their addresses",
        )),
    }
}

/// The memory of `tensors`, which are in one place. On a device, its transfers follow all that their
/// streams have been given so far, and a copy keeps them allocated.
///
/// # Safety
///
/// As for [`PagedMemory::at`]. This is the thread that described the tensors.
pub(crate) unsafe fn memory_of<'a>(
    tensors: &[Tensor],
    layout: &Layout,
    starts: &[usize],
) -> Result<PagedMemory<'a>> {
    // SAFETY: the caller's promise.
    let mut memory = unsafe { PagedMemory::at(layout, tensors[0].device(), starts) }?;
    memory.keep_alive(tensors.iter().map(Tensor::storage).collect::<Vec<_>>());
    let streams = tensors.iter().filter_map(|tensor| tensor.cuda?.stream);
    for stream in streams.collect::<BTreeSet<_>>() {
        // SAFETY: an array keeps its stream alive, and torch never destroys one.
        unsafe { memory.after(stream) }?;
    }
    Ok(memory)
}
