//! Few query tokens: a task takes a span of one token's context for some KV heads, and the spans'
//! results are merged. Rows are read where they lie, since each is used too seldom to copy it.

mod heads;

use std::{mem, ops::Range};

use rayon::prelude::*;

use self::heads::{HEADS, Heads, Part, Rows, TILE};
use crate::{Address, call::Call, simd::Simd};

/// Tokens of a span. It does not follow the number of threads, so that the result does not either.
const SPAN: usize = 1024;

/// Tasks for each thread, so that they end at about the same time.
const TASKS: usize = 4;

struct Task<'a> {
    entry: usize,
    token: usize,
    /// They are neighbours in a page, and memory is read fastest in long runs.
    kv_heads: Range<usize>,
    span: &'a [Address],
}

pub(crate) fn run<S: Simd>(simd: S, call: &Call, out: &mut [f32]) {
    let (shape, mut tasks, mut groups) = (call.shape, Vec::new(), Vec::new());
    let spans: usize = call.tables.iter().map(|table| table.len().div_ceil(SPAN)).sum();
    let together = spans * shape.sequence * shape.kv_heads / (TASKS * rayon::current_num_threads());
    let together = together.clamp(1, shape.kv_heads);
    for entry in 0..call.tables.len() {
        for token in 0..shape.sequence {
            for first in (0..shape.kv_heads).step_by(together) {
                let (kv_heads, start) = (first..shape.kv_heads.min(first + together), tasks.len());
                let task = |span| Task { entry, token, kv_heads: kv_heads.clone(), span };
                tasks.extend(call.context(entry, token).chunks(SPAN).map(task));
                groups.push((kv_heads.len() * call.group(), start..tasks.len()));
            }
        }
    }
    let tasks = tasks.par_iter().with_min_len(call.tasks_for_a_thread(tasks.len()));
    let results: Vec<_> = tasks.map(|task| task.run(simd, call)).collect();
    let heads = groups.iter().flat_map(|(heads, spans)| (0..*heads).map(move |head| (head, spans)));
    for (out, (head, spans)) in out.chunks_mut(shape.head_dim).zip(heads) {
        merge(results[spans.clone()].iter().map(|span| &span[head]), out);
    }
}

impl Task<'_> {
    /// A part for each query head.
    fn run<S: Simd>(&self, simd: S, call: &Call) -> Vec<Part> {
        let group = |kv_head| {
            let queries = call.queries(self.entry, self.token, kv_head);
            let queries = queries.chunks(HEADS * call.shape.head_dim);
            Vec::from_iter(queries.map(|queries| Heads::new(simd, queries, call)))
        };
        let mut groups: Vec<_> = self.kv_heads.clone().map(group).collect();
        let of_tile = |addresses| self.kv_heads.clone().map(move |kv_head| (addresses, kv_head));
        let (mut tile, mut next) = (&mut Rows::default(), &mut Rows::default());
        let mut tile_head = None;
        for step in self.span.chunks(TILE).flat_map(of_tile).map(Some).chain([None]) {
            mem::swap(&mut tile, &mut next);
            if let Some((addresses, kv_head)) = step {
                next.fill(call, addresses, kv_head);
            }
            if let Some(kv_head) = mem::replace(&mut tile_head, step.map(|(_, kv_head)| kv_head)) {
                let group = &mut groups[kv_head - self.kv_heads.start];
                group.iter_mut().for_each(|heads| heads.absorb(tile, next));
            }
        }
        groups.iter().flatten().flat_map(Heads::results).collect()
    }
}

fn merge<'a>(parts: impl Iterator<Item = &'a Part> + Clone, out: &mut [f32]) {
    let max = parts.clone().map(|part| part.max).fold(f32::MIN, f32::max);
    let total: f32 = parts.clone().map(|part| part.total * (part.max - max).exp2()).sum();
    out.fill(0.0);
    for part in parts {
        let share = (part.max - max).exp2() / total;
        out.iter_mut().zip(&part.out).for_each(|(out, number)| *out += number * share);
    }
}
