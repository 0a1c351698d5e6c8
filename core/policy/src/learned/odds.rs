//! The odds of a reuse within each span of age, if there was none before.
//!
//! Their logarithms are set at a few knots, and run straight between those. With the same odds in
//! all spans the rate of reuse falls with age, as `lru` assumes.

use super::age::{SPANS, ages_of, span_of};

const SPANS_A_KNOT: usize = 4;
pub(super) const KNOTS: usize = SPANS / SPANS_A_KNOT + 1;
/// The logarithm before any training.
pub(super) const PRIOR: f32 = -4.0;

/// What became of a visit: it passed some spans unused, and was reused in the next or not yet.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub(super) spans: usize,
    pub(super) reused: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Odds(pub(super) [f32; KNOTS]);

impl Odds {
    /// The gradient of the surprise at `outcome`, for each knot.
    pub(super) fn errors(&self, Outcome { spans, reused }: Outcome) -> [f32; KNOTS] {
        let mut errors = [0.0; KNOTS];
        for span in 0..(spans + usize::from(reused)).min(SPANS) {
            let (error, (knot, share)) =
                (self.chance(span) - f32::from(span == spans), place(span));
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
        let (first, seen) = (span_of(age), span_of(oldest));
        let (mut unused, mut hits, mut held, mut best) = (1.0, 0.0, 0.0, 0.0_f32);
        for span in first..seen.max(first + 1) {
            let ages = ages_of(span);
            let left = (ages.end - age.clamp(ages.start, ages.end - 1)) as f32;
            let share = left / (ages.end - ages.start) as f32;
            let chance = self.chance(span.min(seen.saturating_sub(1))) * share;
            held += unused * left * (1.0 - chance / 2.0);
            hits += unused * chance;
            unused *= 1.0 - chance;
            best = best.max(hits / held);
        }
        best
    }

    fn chance(&self, span: usize) -> f32 {
        let (knot, share) = place(span);
        let log = self.0[knot] * (1.0 - share) + self.0[knot + 1] * share;
        1.0 / (1.0 + (-log.clamp(-20.0, 20.0)).exp())
    }
}

/// The knot before a span, and how far it is towards the next.
fn place(span: usize) -> (usize, f32) {
    (span / SPANS_A_KNOT, (span % SPANS_A_KNOT) as f32 / SPANS_A_KNOT as f32)
}
