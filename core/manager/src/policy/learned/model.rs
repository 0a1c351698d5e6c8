//! The chance of a reuse by age: a network of one small layer, trained one visit at a time.
//!
//! It gives the odds of a reuse within each span of age, if there was none before. They are set at
//! a few knots, and run straight between those. Untrained, all spans have the same odds, so the
//! rate of reuse falls with age, as `lru` assumes.

use std::array;

use super::{
    age::{SPANS, ages_of, span_of},
    visit::{INPUTS, Inputs},
};

const WIDTH: usize = 16;
const SPANS_A_KNOT: usize = 4;
const KNOTS: usize = SPANS / SPANS_A_KNOT + 1;
/// The logarithm of the odds before any training.
const PRIOR: f32 = -4.0;
/// Steps shrink as gradients add up. Fading that sum keeps the model able to change its mind.
const FADE: f32 = 2e-4;
const KNOT_RATE: f32 = 0.25;
const INPUT_RATE: f32 = 0.45;

type Vector = [f32; WIDTH];

fn dot(one: &Vector, other: &Vector) -> f32 {
    // Four sums, so that it needs no reordering to be vectorised.
    let sums: [f32; 4] =
        array::from_fn(|i| (0..4).map(|j| one[j * 4 + i] * other[j * 4 + i]).sum());
    sums.iter().sum()
}

fn add(sum: &mut Vector, vector: &Vector, times: f32) {
    sum.iter_mut().zip(vector).for_each(|(sum, value)| *sum += value * times);
}

#[derive(Clone, Copy)]
struct Row {
    weights: Vector,
    /// The fading sum of its squared gradients.
    energy: f32,
}

impl Row {
    /// The gradient is `direction`, whose square is `norm`, `times` a number.
    fn descend(&mut self, direction: &Vector, norm: f32, times: f32, rate: f32) {
        self.energy = (self.energy * (1.0 - FADE) + norm * times * times).max(1.0);
        add(&mut self.weights, direction, -rate * times / self.energy.sqrt());
    }
}

pub(super) struct Model {
    inputs: [Row; INPUTS],
    knots: [Row; KNOTS],
    /// What all knots have in common.
    common: Row,
}

impl Model {
    pub(super) fn new(random: &mut fastrand::Rng) -> Self {
        let zero = Row { weights: [0.0; WIDTH], energy: 1.0 };
        let mut row = |_| Row { weights: array::from_fn(|_| (random.f32() - 0.5) * 0.3), ..zero };
        let common = Row { weights: array::from_fn(|unit| f32::from(unit == 1)), ..zero };
        Self { inputs: array::from_fn(&mut row), knots: [zero; KNOTS], common }
    }

    /// Learns that a visit passed some `spans` of age unused, and was `reused` in the next or not.
    pub(super) fn learn(&mut self, inputs: &Inputs, spans: usize, reused: bool) {
        let (hidden, mut errors) = (self.hidden(inputs), [0.0; KNOTS]);
        let odds = self.odds(&hidden);
        for span in 0..(spans + usize::from(reused)).min(SPANS) {
            let (error, (knot, share)) =
                (chance(&odds, span) - f32::from(span == spans), place(span));
            errors[knot] += error * (1.0 - share);
            errors[knot + 1] += error * share;
        }
        let (mut back, norm, total) = ([0.0; WIDTH], dot(&hidden, &hidden), errors.iter().sum());
        let knots = self.knots.iter_mut().zip(errors).filter(|(_, error)| *error != 0.0);
        for (row, error) in knots.chain([(&mut self.common, total)]) {
            add(&mut back, &row.weights, error);
            row.descend(&hidden, norm, error, KNOT_RATE);
        }
        for (back, unit) in back.iter_mut().zip(hidden) {
            let slope = (1.0 - unit * unit / 4.0).max(0.0);
            *back *= slope * slope.sqrt();
        }
        back[0] = 0.0;
        let norm = dot(&back, &back);
        for (row, input) in self.inputs.iter_mut().zip(inputs).filter(|(_, it)| **it != 0.0) {
            row.descend(&back, norm, *input, INPUT_RATE);
        }
    }

    /// The most hits for each millisecond held that any horizon gives, at this `age`. Nothing has
    /// been seen of ages past the `oldest`.
    pub(super) fn worth(&self, inputs: &Inputs, age: u64, oldest: u64) -> f32 {
        let (odds, first, seen) = (self.odds(&self.hidden(inputs)), span_of(age), span_of(oldest));
        let (mut unused, mut hits, mut held, mut best) = (1.0, 0.0, 0.0, 0.0_f32);
        for span in first..seen.max(first + 1) {
            let ages = ages_of(span);
            let left = (ages.end - age.clamp(ages.start, ages.end - 1)) as f32;
            let share = left / (ages.end - ages.start) as f32;
            let chance = chance(&odds, span.min(seen.saturating_sub(1))) * share;
            held += unused * left * (1.0 - chance / 2.0);
            hits += unused * chance;
            unused *= 1.0 - chance;
            best = best.max(hits / held);
        }
        best
    }

    /// Each unit is bent to lie within ±2. The first is a constant.
    fn hidden(&self, inputs: &Inputs) -> Vector {
        let mut sums = [0.0; WIDTH];
        self.inputs
            .iter()
            .zip(inputs)
            .for_each(|(row, input)| add(&mut sums, &row.weights, *input));
        let mut hidden = sums.map(|sum| sum / (1.0 + sum * sum / 4.0).sqrt());
        hidden[0] = 1.0;
        hidden
    }

    /// Their logarithms, at each knot.
    fn odds(&self, hidden: &Vector) -> [f32; KNOTS] {
        let common = PRIOR + dot(&self.common.weights, hidden);
        array::from_fn(|knot| common + dot(&self.knots[knot].weights, hidden))
    }
}

/// The knot before a span, and how far it is towards the next.
fn place(span: usize) -> (usize, f32) {
    (span / SPANS_A_KNOT, (span % SPANS_A_KNOT) as f32 / SPANS_A_KNOT as f32)
}

fn chance(odds: &[f32; KNOTS], span: usize) -> f32 {
    let (knot, share) = place(span);
    let log = odds[knot] * (1.0 - share) + odds[knot + 1] * share;
    1.0 / (1.0 + (-log.clamp(-20.0, 20.0)).exp())
}
