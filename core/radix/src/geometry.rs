//! The shape of a model's KV, and where each row of it lies in a page.
//!
//! A page starts with its tokens, 4 bytes each and little-endian, in room for a full page's that is
//! rounded up to 64 bytes and filled with zeros. Then comes `[layer][K|V][kv_head][row][dim]`, for
//! as many rows as it has tokens.

use std::ops::Range;

use kvrack_attention::{Address, Dtype, Page};
use kvrack_backend::{Error, MAX_PAYLOAD, Result};

/// Part of every key, so that pages of another format are never found.
const FORMAT: u32 = 1;

/// The shape of a model's KV.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// The layers that attend.
    pub layers: usize,
    /// Heads of the keys and values.
    pub kv_heads: usize,
    /// Numbers in a head.
    pub head_dim: usize,
    /// How pages store them.
    pub dtype: Dtype,
    /// Tokens in a full page, from 1 to 256.
    pub page_tokens: usize,
}

impl Geometry {
    /// It is checked when a cache is [opened](crate::PrefixCache::open).
    pub fn new(
        layers: usize,
        kv_heads: usize,
        head_dim: usize,
        dtype: Dtype,
        page_tokens: usize,
    ) -> Self {
        Self { layers, kv_heads, head_dim, dtype, page_tokens }
    }

    /// After this, no size within a page overflows.
    pub(crate) fn check(&self) -> Result<()> {
        let Self { layers, kv_heads, head_dim, dtype, page_tokens } = *self;
        if !(1..=Address::MAX_ROWS).contains(&page_tokens) {
            let most = Address::MAX_ROWS;
            return Err(Error::input(format!("page_tokens is {page_tokens}; give 1 to {most}")));
        }
        let factors = [layers, kv_heads, head_dim, dtype.size(), page_tokens];
        let problem = match factors.into_iter().fold(2, usize::saturating_mul) {
            0 => "are empty; give at least 1 of each",
            1..=MAX_PAYLOAD => return Ok(()),
            _ => "are over the limit of 1 GiB; lower page_tokens",
        };
        Err(Error::input(format!(
            "pages of {layers} layers with {kv_heads} KV heads of {head_dim} numbers {problem}"
        )))
    }

    /// Its part of a namespace, besides the tokens in a chunk.
    pub(crate) fn describe(&self) -> String {
        let Self { layers, kv_heads, head_dim, dtype, .. } = self;
        format!("format {FORMAT}, {layers} x {kv_heads} x {head_dim} {}", dtype.name())
    }

    pub(crate) fn tokens_bytes(&self) -> usize {
        (4 * self.page_tokens).next_multiple_of(64)
    }

    fn row_bytes(&self) -> usize {
        self.head_dim * self.dtype.size()
    }

    /// How many runs of rows a page has: one for each head of each layer's keys and values.
    pub(crate) fn planes(&self) -> usize {
        self.layers * 2 * self.kv_heads
    }

    /// The first plane of a layer's keys, and of its values.
    pub(crate) fn planes_of(&self, layer: usize) -> [usize; 2] {
        [2 * layer * self.kv_heads, (2 * layer + 1) * self.kv_heads]
    }

    pub(crate) fn page_bytes(&self, rows: usize) -> usize {
        self.tokens_bytes() + rows * self.planes() * self.row_bytes()
    }

    /// The rows of a page of `len` bytes, if there is such a page.
    pub(crate) fn rows(&self, len: usize) -> Option<usize> {
        let rows = len.checked_sub(self.tokens_bytes())? / (self.planes() * self.row_bytes());
        ((1..=self.page_tokens).contains(&rows) && self.page_bytes(rows) == len).then_some(rows)
    }

    /// Where the rows `some` of a plane lie, in a page that has `rows`.
    pub(crate) fn span(&self, rows: usize, plane: usize, some: Range<usize>) -> Range<usize> {
        let at = |row| self.tokens_bytes() + (plane * rows + row) * self.row_bytes();
        at(some.start)..at(some.end)
    }

    /// One layer of a page that has `rows`.
    pub(crate) fn layer<'a>(&self, page: &'a [u8], rows: usize, layer: usize) -> Page<'a> {
        let heads = |plane| &page[self.span(rows, plane, 0..self.kv_heads * rows)];
        let [keys, values] = self.planes_of(layer).map(heads);
        Page::new(keys, values)
    }

    /// The tokens of a page of `len` bytes that begins with `start`.
    pub(crate) fn read_tokens(&self, start: &[u8], len: usize) -> Option<Vec<u32>> {
        let words = start.as_chunks().0.get(..self.rows(len)?)?;
        Some(words.iter().copied().map(u32::from_le_bytes).collect())
    }

    pub(crate) fn write_tokens(&self, page: &mut [u8], tokens: &[u32]) {
        let room = &mut page[..self.tokens_bytes()];
        room.fill(0);
        let words = room.as_chunks_mut().0.iter_mut();
        words.zip(tokens).for_each(|(word, token)| *word = token.to_le_bytes());
    }
}
