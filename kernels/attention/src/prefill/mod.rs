//! Many query tokens: a task takes a run of them for one KV head, and walks the context in tiles.
//!
//! Each tile is widened to f32 once, and then serves all of the task's panels of queries.

mod panel;

use rayon::prelude::*;

pub(crate) use self::panel::rows;
use self::panel::{Panel, TILE, Tile};
use crate::{Dtype, call::Call, simd::Simd};

/// The most panels of a task. With heads of 128 they fit a second-level cache of 512 KiB.
const PANELS: usize = 8;
/// Tasks are made smaller if there would be fewer than this. It does not follow the number of
/// threads, so that the result does not either.
const TASKS: usize = 32;

struct Task<'a> {
    entry: usize,
    kv_head: usize,
    first_token: usize,
    /// For each of its tokens, `[head][dim]`.
    out: Vec<&'a mut [f32]>,
}

pub(crate) fn run<S: Simd>(simd: S, call: &Call, out: &mut [f32]) {
    let (shape, group) = (call.shape, call.group());
    let panels = (out.len() / shape.head_dim / rows::<S>() / TASKS).clamp(1, PANELS);
    let tokens = (panels * rows::<S>() / group).max(1);
    let token_len = shape.heads * shape.head_dim;
    let mut tasks = Vec::new();
    for (entry, out) in out.chunks_mut(shape.sequence * token_len).enumerate() {
        // The last tokens see the most, so they start first.
        for (run, out) in out.chunks_mut(tokens * token_len).enumerate().rev() {
            let (first_task, first_token) = (tasks.len(), run * tokens);
            let task = |kv_head| Task { entry, kv_head, first_token, out: Vec::new() };
            tasks.extend((0..shape.kv_heads).map(task));
            for (at, out) in out.chunks_mut(group * shape.head_dim).enumerate() {
                tasks[first_task + at % shape.kv_heads].out.push(out);
            }
        }
    }
    let share = call.tasks_for_a_thread(tasks.len());
    let tasks = tasks.into_par_iter().with_min_len(share).with_max_len(share);
    tasks.for_each(|task| task.run(simd, call));
}

impl Task<'_> {
    fn run<S: Simd>(mut self, simd: S, call: &Call) {
        let (dim, tokens) =
            (call.shape.head_dim, self.first_token..self.first_token + self.out.len());
        let context = call.context(self.entry, tokens.end - 1);
        let queries = tokens.flat_map(|token| {
            let position = call.context(self.entry, token).len() - 1;
            let heads = call.queries(self.entry, token, self.kv_head).chunks(dim);
            heads.map(move |query| (position, query))
        });
        let queries: Vec<_> = queries.collect();
        let panel = |queries| Panel::new(simd, queries, dim, call.scale());
        let mut panels: Vec<_> = queries.chunks(rows::<S>()).map(panel).collect();

        let mut tile = Tile::new(simd, dim);
        for (at, addresses) in context.chunks(TILE).enumerate() {
            tile.tokens = at * TILE..at * TILE + addresses.len();
            simd.enabled(
                #[inline(always)]
                || {
                    for (&address, [key_slot, value_slot]) in addresses.iter().zip(tile.slots()) {
                        let [key, value] = call.row(address, self.kv_head);
                        widen(simd, call.shape.dtype, key, key_slot);
                        widen(simd, call.shape.dtype, value, value_slot);
                    }
                },
            );
            panels.iter_mut().for_each(|panel| panel.absorb(&mut tile));
        }
        let heads = self.out.iter_mut().flat_map(|out| out.chunks_mut(dim));
        for (row, out) in heads.enumerate() {
            panels[row / rows::<S>()].write(row % rows::<S>(), out);
        }
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, dtype: Dtype, row: &[u8], slot: &mut [S::Vector]) {
    for (bytes, vector) in row.chunks(S::LANES * dtype.size()).zip(slot) {
        *vector = simd.load_padded(dtype, bytes);
    }
}
