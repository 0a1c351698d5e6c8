//! The shape of a model's KV, and where that puts its pages.

use std::ops::Range;

use kvrack_backend::{Error, Result};

const MAX_LAYERS: usize = 1 << 16;
const MAX_BLOCKS: usize = 1 << 24;

/// The shape of a model's KV, and how much of it stays mapped. Pages here are KV pages: the fewest
/// physical pages that hold a whole number of blocks, in every layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KvOptions {
    /// How many layers there are, up to 64 Ki.
    pub layers: usize,
    /// How many blocks there are addresses for, up to 16 Mi. They need not fit the budget.
    pub blocks: usize,
    /// The bytes of a block in one layer.
    pub block_size: usize,
    /// The pages that stay mapped while it is awake, so that it can always run. 1 by default.
    pub min_pages: usize,
    /// The idle pages that a thread maps ahead of need. 4 by default.
    pub map_ahead: usize,
    /// The most idle pages that stay mapped, at least `map_ahead`. 8 by default.
    pub max_idle: usize,
}

impl KvOptions {
    /// This shape, with the defaults.
    pub fn new(layers: usize, blocks: usize, block_size: usize) -> Self {
        Self { layers, blocks, block_size, min_pages: 1, map_ahead: 4, max_idle: 8 }
    }
}

/// A region holds each layer in turn, and then the weights. Lengths are in physical pages.
#[derive(Clone, Copy, Default)]
pub(super) struct Geometry {
    pub(super) layers: usize,
    pub(super) blocks: usize,
    pub(super) blocks_per_page: usize,
    pub(super) kv_pages: usize,
    /// A KV page's length in one layer.
    span: usize,
    pub(super) layer_len: usize,
    pub(super) len: usize,
}

impl Geometry {
    pub(super) fn new(options: &KvOptions, weights: usize, page_size: usize) -> Result<Self> {
        let &KvOptions { layers, blocks, block_size, min_pages, map_ahead, max_idle } = options;
        let refuse = |problem: String| Err(Error::input(problem));
        if layers == 0 || block_size == 0 || !(1..=MAX_BLOCKS).contains(&blocks) {
            return refuse(format!(
                "layers and block_size must be at least 1, and blocks from 1 to {MAX_BLOCKS}"
            ));
        }
        if layers > MAX_LAYERS {
            return refuse(format!("layers is {layers}; give at most {MAX_LAYERS}"));
        }
        if map_ahead > max_idle {
            return refuse(format!("map_ahead is {map_ahead}; raise max_idle to at least that"));
        }
        let layer_len = blocks.checked_mul(block_size).map(|bytes| bytes.div_ceil(page_size));
        let len = layer_len
            .and_then(|len| len.checked_mul(layers)?.checked_add(weights.div_ceil(page_size)))
            .filter(|len| len.checked_mul(page_size).is_some());
        let Some((layer_len, len)) = layer_len.zip(len) else {
            return refuse("the model is larger than the address space; lower blocks".into());
        };
        // No block straddles two KV pages, and none leaves a gap: a layer is one plain array.
        let common = block_size.trailing_zeros().min(page_size.trailing_zeros());
        let (blocks_per_page, span) = (page_size >> common, block_size >> common);
        let kv_pages = blocks.div_ceil(blocks_per_page);
        if min_pages > kv_pages {
            return refuse(format!(
                "min_pages is {min_pages}, and the blocks fill only {kv_pages}"
            ));
        }
        Ok(Self { layers, blocks, blocks_per_page, kv_pages, span, layer_len, len })
    }

    /// The last page may have fewer than the others.
    pub(super) fn blocks_of(&self, page: usize) -> Range<usize> {
        page * self.blocks_per_page..self.blocks.min((page + 1) * self.blocks_per_page)
    }

    /// The physical pages of these KV pages. Neighbours share a run, so that the list is short
    /// even for a request that no budget could meet.
    pub(super) fn runs(&self, pages: &[usize]) -> Vec<Range<usize>> {
        let in_all_layers = |neighbours: &[usize]| {
            let start = neighbours[0] * self.span;
            let end = self.layer_len.min(start + neighbours.len() * self.span);
            (0..self.layers).map(|layer| layer * self.layer_len).map(move |at| at + start..at + end)
        };
        pages.chunk_by(|page, next| page + 1 == *next).flat_map(in_all_layers).collect()
    }

    pub(super) fn weights(&self) -> Range<usize> {
        self.layers * self.layer_len..self.len
    }
}
