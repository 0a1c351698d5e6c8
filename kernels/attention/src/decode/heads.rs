//! The online softmax of up to four query heads that share their rows, with dims across the lanes.

use crate::{Dtype, simd::Simd};

/// Query heads that a loaded vector serves at once. Scores are `[token][HEADS]`.
pub(super) const HEADS: usize = 4;
/// Tokens of a tile.
pub(super) const TILE: usize = 32;
const CACHE_LINE: usize = 64;

/// One head's softmax over a span, before the division.
pub(super) struct Part<'a> {
    pub(super) max: f32,
    pub(super) total: f32,
    pub(super) out: &'a [f32],
}

/// Where a tile's keys and values lie.
#[derive(Default)]
pub(super) struct Rows<'a> {
    len: usize,
    keys: [&'a [u8]; TILE],
    values: [&'a [u8]; TILE],
}

impl<'a> Rows<'a> {
    #[inline]
    pub(super) fn fill(&mut self, rows: impl ExactSizeIterator<Item = [&'a [u8]; 2]>) {
        self.len = rows.len();
        for ((key, value), row) in self.keys.iter_mut().zip(&mut self.values).zip(rows) {
            [*key, *value] = row;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }
}

pub(super) struct Heads<S: Simd> {
    simd: S,
    count: usize,
    /// `[vector of dims][head]`.
    queries: Vec<[S::Vector; HEADS]>,
    /// `[head][vector of dims]`: the weighted values so far, not yet divided by `total`.
    out: Vec<S::Vector>,
    /// The highest score so far, which weights are relative to, and their sum. Lane `i` is of head
    /// `i % HEADS`. A head's lanes all hold its maximum, but each only a part of its sum.
    max: S::Vector,
    total: S::Vector,
    scores: Vec<S::Vector>,
}

impl<S: Simd> Heads<S> {
    pub(super) fn new(simd: S, numbers: &[f32], dim: usize, scale: f32) -> Self {
        let (zero, vectors, count) = (simd.splat(0.0), dim.div_ceil(S::LANES), numbers.len() / dim);
        let mut queries = vec![[zero; HEADS]; vectors];
        for (head, query) in numbers.chunks(dim).enumerate() {
            for (heads, numbers) in queries.iter_mut().zip(query.chunks(S::LANES)) {
                let lanes = simd.lanes_mut(&mut heads[head..]);
                lanes.iter_mut().zip(numbers).for_each(|(lane, number)| *lane = number * scale);
            }
        }
        let (out, scores) = (vec![zero; count * vectors], vec![zero; TILE * HEADS / S::LANES]);
        Self { simd, count, queries, out, max: simd.splat(f32::MIN), total: zero, scores }
    }

    pub(super) fn result(&self, head: usize) -> Part<'_> {
        let (simd, both) = (self.simd, [self.max, self.total]);
        let (max, totals) = simd.lanes(&both).split_at(S::LANES);
        let total = totals[head..].iter().step_by(HEADS).sum();
        Part { max: max[head], total, out: simd.lanes(&self.out[head * self.queries.len()..]) }
    }

    /// Takes in `tile`. The CPU cannot guess where a page lies, so the values are prefetched while
    /// the keys are read, and the keys of `next` while the values are.
    pub(super) fn absorb(&mut self, dtype: Dtype, tile: &Rows, next: &Rows) {
        match self.count {
            1 => self.absorb_for::<1>(dtype, tile, next),
            2 => self.absorb_for::<2>(dtype, tile, next),
            3 => self.absorb_for::<3>(dtype, tile, next),
            _ => self.absorb_for::<HEADS>(dtype, tile, next),
        }
    }

    fn absorb_for<const N: usize>(&mut self, dtype: Dtype, tile: &Rows, next: &Rows) {
        // Each arm is compiled for its own format.
        self.simd.enabled(
            #[inline(always)]
            || match dtype {
                Dtype::F32 => self.absorb_as::<N>(Dtype::F32, tile, next),
                Dtype::Bf16 => self.absorb_as::<N>(Dtype::Bf16, tile, next),
                Dtype::F16 => self.absorb_as::<N>(Dtype::F16, tile, next),
            },
        );
    }

    #[inline(always)]
    fn absorb_as<const N: usize>(&mut self, dtype: Dtype, tile: &Rows, next: &Rows) {
        let (values, vectors) = (&tile.values[..tile.len], self.queries.len());
        self.score::<N>(dtype, &tile.keys[..tile.len], values);
        let fade = self.weigh(tile.len);
        let pairs = values[0].len() / (2 * S::LANES * dtype.size());
        let mut ahead = next.keys[..next.len].iter();
        // One key for each row's worth of values: in a burst, the CPU would drop some requests.
        let mut wait = 1;
        for pair in 0..pairs {
            let simd = self.simd;
            self.gather::<N, 2>(
                dtype,
                values,
                2 * pair,
                fade,
                #[inline(always)]
                || {
                    wait -= 1;
                    if wait == 0 {
                        wait = pairs;
                        prefetch(simd, ahead.next().copied().unwrap_or_default());
                    }
                },
            );
        }
        for vector in 2 * pairs..vectors {
            self.gather::<N, 1>(dtype, values, vector, fade, || ());
        }
    }

    /// Two keys at a time, for enough independent sums. An odd last one is taken twice.
    #[inline(always)]
    fn score<const N: usize>(&mut self, dtype: Dtype, keys: &[&[u8]], values: &[&[u8]]) {
        let (simd, step) = (self.simd, S::LANES * dtype.size());
        for (at, (pair, values)) in keys.chunks(2).zip(values.chunks(2)).enumerate() {
            for value in values {
                prefetch(simd, value);
            }
            let [a, b] = [pair[0], pair[pair.len() - 1]].map(|key| key.chunks_exact(step));
            let (rest_a, rest_b) = (a.remainder(), b.remainder());
            let mut sums = [[simd.splat(0.0); HEADS]; 2];
            for ((a, b), queries) in a.zip(b).zip(&self.queries) {
                let keys = [simd.load(dtype, a), simd.load(dtype, b)];
                add_products::<S, N, 2>(simd, &mut sums, keys, queries);
            }
            if let (false, Some(queries)) = (rest_a.is_empty(), self.queries.last()) {
                let keys = [simd.load_padded(dtype, rest_a), simd.load_padded(dtype, rest_b)];
                add_products::<S, N, 2>(simd, &mut sums, keys, queries);
            }
            let scores = simd.lanes_mut(&mut self.scores).as_chunks_mut().0;
            [scores[2 * at], scores[2 * at + 1]] = [simd.sums(sums[0]), simd.sums(sums[1])];
        }
    }

    /// Turns scores into weights, and returns what each head's earlier weights shrink by.
    #[inline(always)]
    fn weigh(&mut self, tokens: usize) -> [f32; HEADS] {
        let (simd, mut max) = (self.simd, [self.max]);
        simd.lanes_mut(&mut self.scores)[tokens * HEADS..].fill(f32::NEG_INFINITY);
        for &scores in &self.scores {
            max[0] = simd.max(max[0], scores);
        }
        let lanes = simd.lanes_mut(&mut max).as_chunks_mut::<HEADS>().0;
        let mut highest = lanes[0];
        for other in &lanes[1..] {
            highest.iter_mut().zip(other).for_each(|(high, other)| *high = high.max(*other));
        }
        lanes.fill(highest);
        let mut total = simd.splat(0.0);
        for scores in &mut self.scores {
            *scores = simd.exp2(simd.sub(*scores, max[0]));
            total = simd.add(total, *scores);
        }
        let fade = simd.exp2(simd.sub(self.max, max[0]));
        (self.max, self.total) = (max[0], simd.mul_add(self.total, fade, total));
        simd.lanes(&[fade]).as_chunks().0[0]
    }

    /// Adds the weighted values to `W` vectors of dims, from `first`. A single one may be short.
    #[inline(always)]
    fn gather<const N: usize, const W: usize>(
        &mut self,
        dtype: Dtype,
        values: &[&[u8]],
        first: usize,
        fade: [f32; HEADS],
        mut at_each_token: impl FnMut(),
    ) {
        let (simd, step, zero) = (self.simd, S::LANES * dtype.size(), self.simd.splat(0.0));
        let mut sums = [[zero; HEADS]; W];
        for (value, weights) in values.iter().zip(simd.lanes(&self.scores).as_chunks::<HEADS>().0) {
            at_each_token();
            let (mut loaded, mut spread) = ([zero; W], [zero; HEADS]);
            if W == 1 {
                loaded[0] = simd.load_padded(dtype, &value[first * step..]);
            } else {
                let bytes = &value[first * step..(first + W) * step];
                for (i, loaded) in loaded.iter_mut().enumerate() {
                    *loaded = simd.load(dtype, &bytes[i * step..]);
                }
            }
            for head in 0..N {
                spread[head] = simd.splat(weights[head]);
            }
            add_products::<S, N, W>(simd, &mut sums, loaded, &spread);
        }
        for head in 0..N {
            let out = &mut self.out[head * self.queries.len() + first..][..W];
            for i in 0..W {
                out[i] = simd.mul_add(out[i], simd.splat(fade[head]), sums[i][head]);
            }
        }
    }
}

#[inline(always)]
fn add_products<S: Simd, const N: usize, const W: usize>(
    simd: S,
    sums: &mut [[S::Vector; HEADS]; W],
    loaded: [S::Vector; W],
    heads: &[S::Vector; HEADS],
) {
    for head in 0..N {
        for i in 0..W {
            sums[i][head] = simd.mul_add(loaded[i], heads[head], sums[i][head]);
        }
    }
}

#[inline(always)]
fn prefetch<S: Simd>(simd: S, row: &[u8]) {
    let mut at = 0;
    while let Some(byte) = row.get(at) {
        simd.prefetch(byte);
        at += CACHE_LINE;
    }
}
