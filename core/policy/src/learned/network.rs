//! From what is known of a visit to its odds: one small layer, trained one visit at a time.

use std::array;

use super::{
    odds::{KNOTS, Odds, Outcome, PRIOR},
    visit::{INPUTS, Inputs, REPLY_INPUTS},
};

const WIDTH: usize = 16;
const KNOT_RATE: f32 = 0.125;
const INPUT_RATE: f32 = 0.45;
const FADE: f32 = 2e-4;

/// The sum of a weight's squared gradients. Steps shrink as it grows, and it fades, so that the
/// weight stays able to move.
#[derive(Clone, Copy, Default)]
pub(super) struct Energy(pub(super) f32);

impl Energy {
    /// What to multiply a gradient by, given its square.
    pub(super) fn step(&mut self, square: f32, rate: f32) -> f32 {
        self.0 = (self.0.max(1.0) * (1.0 - FADE) + square).max(1.0);
        -rate / self.0.sqrt()
    }
}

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

#[derive(Clone, Copy, Default)]
struct Row {
    weights: Vector,
    energy: Energy,
}

impl Row {
    /// The gradient is `direction`, whose square is `norm`, `times` a number.
    fn descend(&mut self, direction: &Vector, norm: f32, times: f32, rate: f32) {
        add(&mut self.weights, direction, times * self.energy.step(norm * times * times, rate));
    }
}

#[derive(Clone)]
pub(super) struct Network {
    inputs: [Row; INPUTS],
    knots: [Row; KNOTS],
    /// What all knots have in common.
    common: Row,
}

impl Network {
    pub(super) fn new(random: &mut fastrand::Rng) -> Self {
        let zero = Row::default();
        let mut row = |at| match at < INPUTS - REPLY_INPUTS {
            true => {
                Row { weights: array::from_fn(|_| (random.f32() - 0.5) * 0.3), ..Row::default() }
            }
            // Replies often tell nothing, so these start silent and move slowly.
            false => Row { energy: Energy(30.0), ..Row::default() },
        };
        let common = Row { weights: array::from_fn(|unit| f32::from(unit == 1)), ..zero };
        Self { inputs: array::from_fn(&mut row), knots: [zero; KNOTS], common }
    }

    pub(super) fn predict(&self, inputs: &Inputs) -> Odds {
        self.odds(&self.hidden(inputs))
    }

    pub(super) fn learn(&mut self, inputs: &Inputs, outcome: Outcome) {
        let hidden = self.hidden(inputs);
        let errors = self.odds(&hidden).errors(outcome);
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

    /// Moves this `share` of the way to `other`.
    pub(super) fn follow(&mut self, other: &Self, share: f32) {
        let ours = self.inputs.iter_mut().chain(&mut self.knots).chain([&mut self.common]);
        for (row, theirs) in
            ours.zip(other.inputs.iter().chain(&other.knots).chain([&other.common]))
        {
            row.weights
                .iter_mut()
                .zip(theirs.weights)
                .for_each(|(it, to)| *it += (to - *it) * share);
        }
    }

    /// All that training changes.
    pub(super) fn parameters(&mut self) -> impl Iterator<Item = &mut f32> {
        let rows = self.inputs.iter_mut().chain(&mut self.knots).chain([&mut self.common]);
        rows.flat_map(|row| row.weights.iter_mut().chain([&mut row.energy.0]))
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

    fn odds(&self, hidden: &Vector) -> Odds {
        let common = PRIOR + dot(&self.common.weights, hidden);
        Odds(array::from_fn(|knot| common + dot(&self.knots[knot].weights, hidden)))
    }
}
