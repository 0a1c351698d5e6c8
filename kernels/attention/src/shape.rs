//! The sizes of a call, and the check of its arguments against them.

use crate::error::ensure;
use crate::{Address, Dtype, Error, Page};

/// The sizes of a call. The batch is as large as its list of tables.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Shape {
    /// Query tokens of each batch entry: 1 to decode, more to prefill.
    pub sequence: usize,
    /// Query heads, a multiple of `kv_heads`. Neighbours share a KV head.
    pub heads: usize,
    /// Heads of the keys and values.
    pub kv_heads: usize,
    /// Numbers in a head.
    pub head_dim: usize,
    /// How the pages store them.
    pub dtype: Dtype,
    /// What scores are multiplied by.
    pub scale: f32,
}

impl Shape {
    /// With the usual scale, `1 / sqrt(head_dim)`.
    pub fn new(
        sequence: usize,
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
        dtype: Dtype,
    ) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        Self { sequence, heads, kv_heads, head_dim, dtype, scale }
    }

    pub(crate) fn check(&self, batch: usize, queries: usize, out: usize) -> Result<(), Error> {
        let Self { sequence, heads, kv_heads, head_dim, scale, .. } = *self;
        let sizes = [sequence, heads, kv_heads, head_dim];
        ensure!(!sizes.contains(&0), "no size may be 0 in {self:?}");
        ensure!(heads % kv_heads == 0, "{heads} heads are no multiple of {kv_heads} KV heads");
        ensure!(scale.is_finite(), "the scale must be finite, not {scale}");
        let sizes = [batch, sequence, heads, head_dim];
        // The batch comes last, so that an empty one hides no overflow.
        let bytes = sizes.into_iter().rev().try_fold(size_of::<f32>(), usize::checked_mul);
        let numbers = bytes.map(|bytes| bytes / size_of::<f32>());
        for (name, len) in [("queries", queries), ("output", out)] {
            ensure!(
                numbers == Some(len),
                "the {name} must be [batch, sequence, head, dim] = {sizes:?}, not {len} numbers"
            );
        }
        Ok(())
    }

    /// The rows of each page, if every page is whole and every address lies in one.
    pub(crate) fn rows(&self, pages: &[Page], tables: &[&[Address]]) -> Result<Vec<usize>, Error> {
        let token = self.kv_heads * self.head_dim * self.dtype.size();
        let mut rows = Vec::with_capacity(pages.len());
        for (at, page) in pages.iter().enumerate() {
            let (keys, values) = (page.keys.len(), page.values.len());
            ensure!(
                keys == values && keys % token == 0 && keys / token <= Address::MAX_ROWS,
                "page {at} has {keys} bytes of keys and {values} of values; both must be the same \
                 number of rows of {token} bytes, and at most {} rows",
                Address::MAX_ROWS
            );
            rows.push(keys / token);
        }
        for (entry, table) in tables.iter().enumerate() {
            ensure!(
                table.len() >= self.sequence,
                "table {entry} has {} addresses, but must end with those of the {} query tokens",
                table.len(),
                self.sequence
            );
            for (token, address) in table.iter().enumerate() {
                let held = rows.get(address.page());
                ensure!(
                    held.is_some_and(|&held| address.row() < held),
                    "token {token} of table {entry} is at {address:?}, but {}",
                    match held {
                        Some(held) => format!("that page has {held} rows"),
                        None => format!("there are {} pages", pages.len()),
                    }
                );
            }
        }
        Ok(rows)
    }
}
