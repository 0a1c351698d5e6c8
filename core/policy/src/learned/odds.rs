//! The odds of a reuse within each span of age, if there was none before.
//!
//! Their logarithms are set at a few knots, and run straight between those. With the same odds in
//! all spans the rate of reuse falls with age, as `lru` assumes.

use super::age::{SPANS, ages_of, span_of};

/// No chance is smaller than one in this many, so that scores still differ by age.
const LONGEST_ODDS: f32 = 5e8;
const SPANS_A_KNOT: usize = 4;
pub(super) const KNOTS: usize = SPANS / SPANS_A_KNOT + 1;
/// The logarithm before any training.
pub(super) const PRIOR: f32 = -4.0;

/// What became of a visit: it passed some spans unused, and was reused in the next or not yet.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    /// The spans before this one do not count.
    pub(super) first: usize,
    pub(super) spans: usize,
    pub(super) reused: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Odds(pub(super) [f32; KNOTS]);

impl Odds {
    /// The gradient of the surprise at `outcome`, for each knot.
    pub(super) fn errors(&self, Outcome { first, spans, reused }: Outcome) -> [f32; KNOTS] {
        let (mut errors, chances) = ([0.0; KNOTS], self.chances());
        for (span, chance) in
            chances.into_iter().enumerate().take(spans + usize::from(reused)).skip(first)
        {
            let (error, (knot, share)) = (chance - f32::from(span == spans), place(span));
            errors[knot] += error * (1.0 - share);
            errors[knot + 1] += error * share;
        }
        errors
    }

    /// This `share` of the way to `other`.
    pub(super) fn towards(&self, other: &Self, share: f32) -> Self {
        Self(std::array::from_fn(|knot| self.0[knot] + (other.0[knot] - self.0[knot]) * share))
    }

    /// The most hits for each millisecond held that any horizon gives, at this `age`. Nothing has
    /// been seen of ages past the `oldest`.
    pub(super) fn worth(&self, age: u64, oldest: u64) -> f32 {
        let (first, seen, chances) = (span_of(age), span_of(oldest), self.chances());
        let (mut unused, mut hits, mut held, mut best) = (1.0, 0.0, 0.0, 0.0_f32);
        for span in first..seen.max(first + 1) {
            let ages = ages_of(span);
            let left = (ages.end - age.clamp(ages.start, ages.end - 1)) as f32;
            let share = left / (ages.end - ages.start) as f32;
            let chance = chances[span.min(seen.saturating_sub(1))] * share;
            held += unused * left * (1.0 - chance / 2.0);
            hits += unused * chance;
            unused *= 1.0 - chance;
            best = best.max(hits / held);
        }
        best
    }

    /// The chance of a reuse at any time from this `age` up to the `oldest`.
    pub(super) fn chance(&self, age: u64, oldest: u64) -> f32 {
        let (first, seen, chances) = (span_of(age), span_of(oldest), self.chances());
        let unused = |span: usize| 1.0 - chances[span.min(seen.saturating_sub(1))];
        1.0 - (first..seen.max(first + 1)).map(unused).product::<f32>()
    }

    /// The chance of a reuse in each span. Between two knots the odds are a product of their fourth
    /// roots, which takes one exponential for each knot instead of one for each span.
    fn chances(&self) -> [f32; SPANS] {
        let roots = self.0.map(|log| (-log.clamp(-80.0, 80.0) / SPANS_A_KNOT as f32).exp());
        let mut chances = [0.0; SPANS];
        for (spans, pair) in chances.as_chunks_mut().0.iter_mut().zip(roots.windows(2)) {
            let (a, b) = (pair[0], pair[1]);
            let against: [f32; SPANS_A_KNOT] =
                [a * a * a * a, a * a * a * b, a * a * b * b, a * b * b * b];
            *spans = against.map(|against| 1.0 / (1.0 + against.min(LONGEST_ODDS)));
        }
        chances
    }
}

/// The knot before a span, and how far it is towards the next.
fn place(span: usize) -> (usize, f32) {
    (span / SPANS_A_KNOT, (span % SPANS_A_KNOT) as f32 / SPANS_A_KNOT as f32)
}
