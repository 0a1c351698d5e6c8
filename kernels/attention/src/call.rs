//! The arguments of a call that has passed its checks, and the way from an address to its bytes.

use std::f32::consts::LOG2_E;

use crate::{Address, Error, Page, Shape};

/// Below this many multiplications, waking another thread costs more than it saves.
const THREAD_WORK: usize = 1 << 18;

pub(crate) struct Call<'a> {
    pub(crate) shape: Shape,
    pub(crate) tables: &'a [&'a [Address]],
    queries: &'a [f32],
    pages: &'a [Page<'a>],
    /// Of each page.
    rows: Vec<usize>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(
        shape: &Shape,
        queries: &'a [f32],
        pages: &'a [Page<'a>],
        tables: &'a [&'a [Address]],
        out: &[f32],
    ) -> Result<Self, Error> {
        shape.check(tables.len(), queries.len(), out.len())?;
        Ok(Self { shape: *shape, tables, queries, pages, rows: shape.rows(pages, tables)? })
    }

    /// The query heads that share a KV head.
    pub(crate) fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// What queries are multiplied by, so that the softmax can use powers of 2.
    pub(crate) fn scale(&self) -> f32 {
        self.shape.scale * LOG2_E
    }

    /// The queries of one KV head, `[head][dim]`.
    pub(crate) fn queries(&self, entry: usize, token: usize, kv_head: usize) -> &'a [f32] {
        let len = self.group() * self.shape.head_dim;
        let at = (entry * self.shape.sequence + token) * self.shape.kv_heads + kv_head;
        &self.queries[at * len..][..len]
    }

    /// What a query token sees: its table up to itself.
    pub(crate) fn context(&self, entry: usize, token: usize) -> &'a [Address] {
        let table = self.tables[entry];
        &table[..=table.len() - self.shape.sequence + token]
    }

    /// A token's key and value.
    #[inline(always)]
    pub(crate) fn row(&self, address: Address, kv_head: usize) -> [&'a [u8]; 2] {
        let (page, len) =
            (&self.pages[address.page()], self.shape.head_dim * self.shape.dtype.size());
        let start = (kv_head * self.rows[address.page()] + address.row()) * len;
        [&page.keys[start..start + len], &page.values[start..start + len]]
    }

    /// The fewest of the call's `tasks` that are worth a thread.
    pub(crate) fn tasks_for_a_thread(&self, tasks: usize) -> usize {
        let context: usize = self.tables.iter().map(|table| table.len()).sum();
        let work = context.saturating_mul(self.queries.len() / self.tables.len());
        THREAD_WORK.div_ceil(work.div_ceil(tasks))
    }
}
