//! Finds the layout of an engine's layers from their shapes and strides.

use std::cmp::Reverse;

use kvrack_backend::{Error, Result};

use crate::Layout;

/// One layer's pages, as an array of `[blocks, heads, tokens, content]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerView {
    /// Where its first byte is.
    pub address: usize,
    /// Its sizes, the last in bytes. The blocks may be a kernel's, several to one of the engine's.
    pub shape: [usize; 4],
    /// The bytes from one block, head and token to the next.
    pub strides: [usize; 3],
}

/// The layout, and where its allocations start.
pub(super) fn describe(
    layers: &[LayerView],
    blocks: usize,
    chunk_blocks: usize,
) -> Result<(Layout, Vec<usize>)> {
    let first = layers.first().ok_or_else(|| Error::input("the layer group has no layers"))?;
    let (shape, strides) = (first.shape, first.strides);
    if let Some(other) = layers.iter().find(|view| (view.shape, view.strides) != (shape, strides)) {
        return Err(Error::input(format!(
            "the layers of one group must have pages alike, but one is {shape:?} with strides \
             {strides:?}, and another is {:?} with strides {:?}",
            other.shape, other.strides
        )));
    }
    let parts = shape[0].checked_div(blocks).filter(|parts| parts * blocks == shape[0]);
    let parts = parts.ok_or_else(|| {
        Error::input(format!(
            "a layer of shape {shape:?} does not hold {blocks} whole blocks, so they have no \
             stride; its first size must be a multiple of that, such as {}",
            shape[0].div_ceil(blocks.max(1)).max(1).saturating_mul(blocks)
        ))
    })?;
    let mut axes = vec![('B', blocks, strides[0].saturating_mul(parts))];
    axes.extend((parts > 1).then_some(('P', parts, strides[0])));
    axes.extend([('H', shape[1], strides[1]), ('N', shape[2], strides[2])]);

    // Layers at even steps may lie within one another, which only an axis can say.
    let mut addresses: Vec<_> = layers.iter().map(|view| view.address).collect();
    let mut steps = addresses.array_windows().map(|[low, high]| high.checked_sub(*low));
    let step = steps.next().flatten().filter(|&step| steps.all(|other| other == Some(step)));
    let (mut order, mut sizes) = (String::new(), Vec::new());
    if let Some(step) = step {
        axes.insert(0, ('L', layers.len(), step));
        addresses.truncate(1);
    } else {
        order.push_str("L|");
        sizes.push(layers.len());
    }
    axes.sort_by_key(|&(_, _, stride)| Reverse(stride));
    order.extend(axes.iter().map(|axis| axis.0).chain(['C']));
    sizes.extend(axes.iter().map(|axis| axis.1).chain([shape[3]]));
    let strides: Vec<_> = axes.iter().map(|axis| axis.2).collect();
    Ok((Layout::strided(&order, &sizes, &strides, 0, chunk_blocks)?, addresses))
}
