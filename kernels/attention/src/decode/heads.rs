//! The online softmax of up to four query heads that share their rows, with dims across the lanes.

use crate::{Address, Dtype, call::Call, simd::Simd};

/// Query heads that a loaded vector serves at once. Scores are `[token][HEADS]`.
pub(super) const HEADS: usize = 4;
/// Tokens of a tile.
pub(super) const TILE: usize = 32;
/// The most tokens whose scores fill one vector.
const BLOCK: usize = 4;
const CACHE_LINE: usize = 64;

/// One head's softmax over a span, before the division.
pub(super) struct Part {
    pub(super) max: f32,
    pub(super) total: f32,
    pub(super) out: Vec<f32>,
}

/// Where a tile's keys and values lie, for one KV head.
#[derive(Default)]
pub(super) struct Rows<'a> {
    len: usize,
    /// The last token is repeated up to a multiple of [`BLOCK`].
    keys: [&'a [u8]; TILE],
    values: [&'a [u8]; TILE],
}

impl<'a> Rows<'a> {
    #[inline]
    pub(super) fn fill(&mut self, call: &Call<'a>, addresses: &[Address], kv_head: usize) {
        self.len = addresses.len();
        for ((key, value), address) in self.keys.iter_mut().zip(&mut self.values).zip(addresses) {
            [*key, *value] = call.row(*address, kv_head);
        }
        for at in self.len..self.len.next_multiple_of(BLOCK) {
            self.keys[at] = self.keys[at - 1];
        }
    }
}

pub(super) struct Heads<S: Simd> {
    simd: S,
    dtype: Dtype,
    dim: usize,
    count: usize,
    /// `[vector of dims][head]`. Here and in `out`, each dim is in its [lane](Self::lane_of).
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
    pub(super) fn new(simd: S, numbers: &[f32], call: &Call) -> Self {
        let (dim, dtype, zero) = (call.shape.head_dim, call.shape.dtype, simd.splat(0.0));
        let (vectors, count) = (dim.div_ceil(S::LANES), numbers.len() / dim);
        let (out, scores) = (vec![zero; count * vectors], vec![zero; TILE * HEADS / S::LANES]);
        let (queries, max) = (vec![[zero; HEADS]; vectors], simd.splat(f32::MIN));
        let mut heads = Self { simd, dtype, dim, count, queries, out, max, total: zero, scores };
        for (head, query) in numbers.chunks(dim).enumerate() {
            for (at, number) in query.iter().enumerate() {
                let lane = heads.lane_of(at);
                let vector = &mut heads.queries[lane / S::LANES][head..];
                simd.lanes_mut(vector)[lane % S::LANES] = number * call.scale();
            }
        }
        heads
    }

    pub(super) fn results(&self) -> impl Iterator<Item = Part> {
        (0..self.count).map(|head| {
            let (simd, both) = (self.simd, [self.max, self.total]);
            let (max, totals) = simd.lanes(&both).split_at(S::LANES);
            let total = totals[head..].iter().step_by(HEADS).sum();
            let lanes = simd.lanes(&self.out[head * self.queries.len()..]);
            Part {
                max: max[head],
                total,
                out: (0..self.dim).map(|at| lanes[self.lane_of(at)]).collect(),
            }
        })
    }

    /// Where a row's number is once it is loaded: in pairs of vectors, as far as those are whole.
    fn lane_of(&self, at: usize) -> usize {
        let (pair, within) = (at - at % (2 * S::LANES), at % (2 * S::LANES));
        let is_split = S::splits_pairs(self.dtype) && pair + 2 * S::LANES <= self.dim;
        if is_split { pair + within % 2 * S::LANES + within / 2 } else { at }
    }

    /// Takes in `tile`. The CPU cannot guess where a page lies, so the keys of `next` are prefetched
    /// while these keys are read, and likewise the values.
    pub(super) fn absorb(&mut self, tile: &Rows, next: &Rows) {
        match self.count {
            1 => self.absorb_for::<1>(tile, next),
            2 => self.absorb_for::<2>(tile, next),
            3 => self.absorb_for::<3>(tile, next),
            _ => self.absorb_for::<HEADS>(tile, next),
        }
    }

    fn absorb_for<const N: usize>(&mut self, tile: &Rows, next: &Rows) {
        // Each arm is compiled for its own format.
        self.simd.enabled(
            #[inline(always)]
            || match self.dtype {
                Dtype::F32 => self.absorb_as::<N>(Dtype::F32, tile, next),
                Dtype::Bf16 => self.absorb_as::<N>(Dtype::Bf16, tile, next),
                Dtype::F16 => self.absorb_as::<N>(Dtype::F16, tile, next),
            },
        );
    }

    #[inline(always)]
    fn absorb_as<const N: usize>(&mut self, dtype: Dtype, tile: &Rows, next: &Rows) {
        self.score::<N>(dtype, tile, next);
        let fade = self.weigh(tile.len);
        // Only AVX-512 has the registers for the sums of four vectors.
        let (whole, mut first) = (self.dim / S::LANES, 0);
        while S::LANES == 16 && first + 4 <= whole {
            self.gather::<N, 4>(dtype, [tile, next], first, fade);
            first += 4;
        }
        while first + 2 <= whole {
            self.gather::<N, 2>(dtype, [tile, next], first, fade);
            first += 2;
        }
        for vector in first..self.queries.len() {
            self.gather::<N, 1>(dtype, [tile, next], vector, fade);
        }
    }

    /// Takes as many keys at a time as have their scores in one vector.
    #[inline(always)]
    fn score<const N: usize>(&mut self, dtype: Dtype, tile: &Rows, next: &Rows) {
        let (simd, step, block) = (self.simd, S::LANES * dtype.size(), S::LANES / HEADS);
        let (pairs, zero) = (self.dim / (2 * S::LANES), simd.splat(0.0));
        let (paired, single) = self.queries.split_at(2 * pairs);
        let blocks = tile.keys[..tile.len.next_multiple_of(block)].chunks_exact(block);
        for ((keys, ahead), scores) in
            blocks.zip(next.keys.chunks_exact(block)).zip(&mut self.scores)
        {
            let (mut sums, mut rows) = ([[zero; HEADS]; BLOCK], [&[][..]; BLOCK]);
            for token in 0..block {
                rows[token] = &keys[token][..self.dim * dtype.size()];
            }
            for (pair, queries) in paired.as_chunks::<2>().0.iter().enumerate() {
                let bytes = 2 * pair * step..2 * (pair + 1) * step;
                for token in 0..block {
                    prefetch(simd, ahead[token], bytes.start, 2 * step);
                    let loaded = simd.load_pair(dtype, &rows[token][bytes.clone()]);
                    add_products::<S, N>(simd, &mut sums[token], loaded[0], &queries[0]);
                    add_products::<S, N>(simd, &mut sums[token], loaded[1], &queries[1]);
                }
            }
            for (vector, queries) in (2 * pairs..).zip(single) {
                for token in 0..block {
                    prefetch(simd, ahead[token], vector * step, step);
                    let loaded = simd.load_padded(dtype, &rows[token][vector * step..]);
                    add_products::<S, N>(simd, &mut sums[token], loaded, queries);
                }
            }
            *scores = simd.sums(&sums);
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
        [tile, next]: [&Rows; 2],
        first: usize,
        fade: [f32; HEADS],
    ) {
        let (simd, step, zero) = (self.simd, S::LANES * dtype.size(), self.simd.splat(0.0));
        let (mut sums, weights) =
            ([[zero; HEADS]; W], simd.lanes(&self.scores).as_chunks::<HEADS>().0);
        for ((value, ahead), weights) in
            tile.values[..tile.len].iter().zip(&next.values).zip(weights)
        {
            prefetch(simd, ahead, first * step, W * step);
            let mut spread = [zero; HEADS];
            for head in 0..N {
                spread[head] = simd.splat(weights[head]);
            }
            if W == 1 {
                let loaded = simd.load_padded(dtype, &value[first * step..]);
                add_products::<S, N>(simd, &mut sums[0], loaded, &spread);
                continue;
            }
            let bytes = &value[first * step..(first + W) * step];
            for pair in 0..W / 2 {
                let loaded = simd.load_pair(dtype, &bytes[2 * pair * step..]);
                add_products::<S, N>(simd, &mut sums[2 * pair], loaded[0], &spread);
                add_products::<S, N>(simd, &mut sums[2 * pair + 1], loaded[1], &spread);
            }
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
fn add_products<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [S::Vector; HEADS],
    loaded: S::Vector,
    heads: &[S::Vector; HEADS],
) {
    for head in 0..N {
        sums[head] = simd.mul_add(loaded, heads[head], sums[head]);
    }
}

#[inline(always)]
fn prefetch<S: Simd>(simd: S, row: &[u8], start: usize, len: usize) {
    for line in 0..len.div_ceil(CACHE_LINE) {
        simd.prefetch(row.as_ptr().wrapping_add(start + line * CACHE_LINE));
    }
}
