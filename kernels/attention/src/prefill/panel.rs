//! The online softmax of a panel of queries, one in each lane.
//!
//! With queries across the lanes, both products multiply a broadcast number of the tile by whole
//! vectors. So nothing is summed across lanes, and keys and values are never transposed.

use std::ops::Range;

use crate::simd::Simd;

/// Tokens of a tile.
pub(super) const TILE: usize = 128;
/// Vectors across a panel, and keys or dims of a block. A block's 12 sums, a line of the panel and
/// one broadcast number are the 16 registers of AVX2.
const WIDTH: usize = 3;
const BLOCK: usize = 4;

/// One number for each query of a panel.
type Line<S> = [<S as Simd>::Vector; WIDTH];

/// The queries of a full panel.
pub(crate) const fn rows<S: Simd>() -> usize {
    WIDTH * S::LANES
}

/// A run of the context as f32, and room for a panel's scores of it.
pub(super) struct Tile<S: Simd> {
    pub(super) tokens: Range<usize>,
    /// Vectors from one token to the next.
    stride: usize,
    keys: Vec<S::Vector>,
    values: Vec<S::Vector>,
    scores: Vec<Line<S>>,
}

impl<S: Simd> Tile<S> {
    pub(super) fn new(simd: S, dim: usize) -> Self {
        // An odd stride spreads a column over all sets of the cache.
        let (stride, zero) = (dim.div_ceil(S::LANES) | 1, simd.splat(0.0));
        let [keys, values] = [(); 2].map(|()| vec![zero; TILE * stride]);
        Self { tokens: 0..0, stride, keys, values, scores: vec![[zero; WIDTH]; TILE] }
    }

    /// Where each token's key and value go.
    pub(super) fn slots(&mut self) -> impl Iterator<Item = [&mut [S::Vector]; 2]> {
        self.keys.chunks_mut(self.stride).zip(self.values.chunks_mut(self.stride)).map(Into::into)
    }
}

pub(super) struct Panel<S: Simd> {
    simd: S,
    /// The positions of its first and its last query in the context.
    first: usize,
    last: usize,
    /// Each query's position, less `first`.
    offsets: Line<S>,
    /// `[dim]`.
    queries: Vec<Line<S>>,
    /// `[dim]` in whole blocks: the weighted values so far, not yet divided by `total`.
    out: Vec<Line<S>>,
    /// The highest score so far, which weights are relative to, and their sum.
    max: Line<S>,
    total: Line<S>,
}

impl<S: Simd> Panel<S> {
    /// From each query's position and numbers, in the order of position.
    pub(super) fn new(simd: S, queries: &[(usize, &[f32])], dim: usize, scale: f32) -> Self {
        let zeros = [simd.splat(0.0); WIDTH];
        let mut panel = Self {
            simd,
            first: queries[0].0,
            last: queries[queries.len() - 1].0,
            offsets: zeros,
            queries: vec![zeros; dim],
            out: vec![zeros; dim.next_multiple_of(BLOCK)],
            max: [simd.splat(f32::MIN); WIDTH],
            total: zeros,
        };
        for (row, &(position, query)) in queries.iter().enumerate() {
            simd.lanes_mut(&mut panel.offsets)[row] = (position - panel.first) as f32;
            for (line, number) in panel.queries.iter_mut().zip(query) {
                simd.lanes_mut(line)[row] = number * scale;
            }
        }
        panel
    }

    pub(super) fn absorb(&mut self, tile: &mut Tile<S>) {
        let (simd, start) = (self.simd, tile.tokens.start);
        let seen_from = |position: usize| (position + 1).min(tile.tokens.end).saturating_sub(start);
        // Every query sees the tile's first `common` tokens, and none sees more than `seen`.
        let (common, seen) = (seen_from(self.first), seen_from(self.last));
        if seen == 0 {
            return;
        }
        let (keys, values) = (simd.lanes(&tile.keys), simd.lanes(&tile.values));
        let (scores, stride) = (&mut tile.scores, tile.stride * S::LANES);
        simd.enabled(
            #[inline(always)]
            || {
                score(
                    simd,
                    &self.queries,
                    keys,
                    stride,
                    &mut scores[..seen.next_multiple_of(BLOCK)],
                )
            },
        );
        let fade = simd.enabled(
            #[inline(always)]
            || {
                for (token, line) in scores[..seen].iter_mut().enumerate().skip(common) {
                    *line = self.mask(start + token, *line, [simd.splat(f32::NEG_INFINITY); WIDTH]);
                }
                self.weigh(&mut scores[..seen])
            },
        );
        simd.enabled(
            #[inline(always)]
            || gather(simd, &scores[..common], values, stride, &fade, &mut self.out),
        );
        simd.enabled(
            #[inline(always)]
            || {
                for token in common..seen {
                    self.gather_masked(start + token, &scores[token], &values[token * stride..]);
                }
            },
        );
    }

    /// `seen` for the queries that see the token at `position`, and `hidden` for the others.
    #[inline(always)]
    fn mask(&self, position: usize, mut seen: Line<S>, hidden: Line<S>) -> Line<S> {
        let offset = self.simd.splat((position - self.first) as f32);
        for i in 0..WIDTH {
            seen[i] = self.simd.if_less([self.offsets[i], offset], hidden[i], seen[i]);
        }
        seen
    }

    /// Turns scores into weights, and returns what the earlier weights shrink by.
    #[inline(always)]
    fn weigh(&mut self, scores: &mut [Line<S>]) -> Line<S> {
        let (simd, mut max) = (self.simd, self.max);
        for line in &*scores {
            for i in 0..WIDTH {
                max[i] = simd.max(max[i], line[i]);
            }
        }
        let [mut total, mut fade] = [[simd.splat(0.0); WIDTH]; 2];
        for line in scores {
            for i in 0..WIDTH {
                line[i] = simd.exp2(simd.sub(line[i], max[i]));
                total[i] = simd.add(total[i], line[i]);
            }
        }
        for i in 0..WIDTH {
            fade[i] = simd.exp2(simd.sub(self.max[i], max[i]));
            self.total[i] = simd.mul_add(self.total[i], fade[i], total[i]);
        }
        self.max = max;
        fade
    }

    /// Adds a value that only some queries see. A weight of 0 would not hide a NaN in it.
    #[inline(always)]
    fn gather_masked(&mut self, position: usize, weights: &Line<S>, value: &[f32]) {
        for (dim, &number) in value[..self.out.len()].iter().enumerate() {
            let mut sums = [self.out[dim]];
            add_products(self.simd, &mut sums, [number], weights);
            self.out[dim] = self.mask(position, sums[0], self.out[dim]);
        }
    }

    pub(super) fn write(&self, row: usize, out: &mut [f32]) {
        let share = self.simd.lanes(&self.total)[row].recip();
        for (out, line) in out.iter_mut().zip(&self.out) {
            *out = self.simd.lanes(line)[row] * share;
        }
    }
}

/// `scores[token] = keys[token] · queries`.
#[inline(always)]
fn score<S: Simd>(
    simd: S,
    queries: &[Line<S>],
    keys: &[f32],
    stride: usize,
    scores: &mut [Line<S>],
) {
    for (block, keys) in scores.as_chunks_mut().0.iter_mut().zip(keys.chunks(BLOCK * stride)) {
        let key = |token: usize| &keys[token * stride..][..queries.len()];
        let (a, b, c, d) = (key(0), key(1), key(2), key(3));
        let mut sums = [[simd.splat(0.0); WIDTH]; BLOCK];
        for dim in 0..queries.len() {
            add_products(simd, &mut sums, [a[dim], b[dim], c[dim], d[dim]], &queries[dim]);
        }
        *block = sums;
    }
}

/// `out[dim] = out[dim] * fade + values[..][dim] · weights`.
#[inline(always)]
fn gather<S: Simd>(
    simd: S,
    weights: &[Line<S>],
    values: &[f32],
    stride: usize,
    fade: &Line<S>,
    out: &mut [Line<S>],
) {
    let (values, stride) = (values.as_chunks::<BLOCK>().0, stride / BLOCK);
    for (at, block) in out.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        let mut sums = [[simd.splat(0.0); WIDTH]; BLOCK];
        for (value, weights) in values.chunks_exact(stride).zip(weights) {
            add_products(simd, &mut sums, value[at], weights);
        }
        for (line, sums) in block.iter_mut().zip(sums) {
            for i in 0..WIDTH {
                line[i] = simd.mul_add(line[i], fade[i], sums[i]);
            }
        }
    }
}

#[inline(always)]
fn add_products<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [Line<S>; N],
    numbers: [f32; N],
    line: &Line<S>,
) {
    for (sums, number) in sums.iter_mut().zip(numbers) {
        for i in 0..WIDTH {
            sums[i] = simd.mul_add(simd.splat(number), line[i], sums[i]);
        }
    }
}
