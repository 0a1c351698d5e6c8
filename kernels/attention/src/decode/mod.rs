//! Few query tokens: a task takes a span of one token's context for one KV head, and the spans'
//! results are merged. Rows are read where they lie, since each is used too seldom to copy it.

mod heads;

use std::mem;

use rayon::prelude::*;

use self::heads::{HEADS, Heads, Part, Rows, TILE};
use crate::{Address, call::Call, simd::Simd};

/// Tokens of a span. It does not follow the number of threads, so that the result does not either.
const SPAN: usize = 1024;

struct Task<'a> {
    queries: &'a [f32],
    kv_head: usize,
    span: &'a [Address],
}

pub(crate) fn run<S: Simd>(simd: S, call: &Call, out: &mut [f32]) {
    let (shape, mut tasks, mut spans) = (call.shape, Vec::new(), Vec::new());
    for entry in 0..call.tables.len() {
        for token in 0..shape.sequence {
            for kv_head in 0..shape.kv_heads {
                let (queries, first) = (call.queries(entry, token, kv_head), tasks.len());
                let task = |span| Task { queries, kv_head, span };
                tasks.extend(call.context(entry, token).chunks(SPAN).map(task));
                spans.push(first..tasks.len());
            }
        }
    }
    let tasks = tasks.par_iter().with_min_len(call.tasks_for_a_thread(tasks.len()));
    let results: Vec<_> = tasks.map(|task| task.run(simd, call)).collect();
    for (out, spans) in out.chunks_mut(call.group() * shape.head_dim).zip(spans) {
        for (head, out) in out.chunks_mut(shape.head_dim).enumerate() {
            let parts = results[spans.clone()].iter();
            merge(parts.map(|span| span[head / HEADS].result(head % HEADS)), out);
        }
    }
}

impl Task<'_> {
    fn run<S: Simd>(&self, simd: S, call: &Call) -> Vec<Heads<S>> {
        let (dim, dtype) = (call.shape.head_dim, call.shape.dtype);
        let heads = |queries| Heads::new(simd, queries, dim, call.scale());
        let mut group: Vec<_> = self.queries.chunks(HEADS * dim).map(heads).collect();
        let (mut tile, mut next) = (&mut Rows::default(), &mut Rows::default());
        let mut tiles = self.span.chunks(TILE);
        loop {
            mem::swap(&mut tile, &mut next);
            let addresses = tiles.next().unwrap_or_default();
            next.fill(addresses.iter().map(|&address| call.row(address, self.kv_head)));
            if !tile.is_empty() {
                group.iter_mut().for_each(|heads| heads.absorb(dtype, tile, next));
            }
            if next.is_empty() {
                return group;
            }
        }
    }
}

fn merge<'a>(parts: impl Iterator<Item = Part<'a>> + Clone, out: &mut [f32]) {
    let max = parts.clone().map(|part| part.max).fold(f32::MIN, f32::max);
    let total: f32 = parts.clone().map(|part| part.total * (part.max - max).exp2()).sum();
    out.fill(0.0);
    for part in parts {
        let share = (part.max - max).exp2() / total;
        out.iter_mut().zip(part.out).for_each(|(out, number)| *out += number * share);
    }
}
