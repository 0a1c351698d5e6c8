//! The odds of a visit: a network's, as far as a network has proved better than age alone.
//!
//! A network finds patterns in noise too, and then evicts worse than `lru`. So a second one, the
//! witness, learns from half of the requests and is judged on the other half.

use super::{
    network::{Energy, Network},
    odds::{KNOTS, Odds, Outcome, PRIOR},
    visit::{Inputs, Part, Visit},
};

/// The share of the way that the average goes to the learner at each request.
const FOLLOWING: f32 = 0.007;
/// A little more than all, since an average is more timid than what it follows.
const MOST_TRUST: f32 = 1.15;

#[derive(Clone)]
pub(super) struct Model {
    learner: Network,
    /// The learner without the jitter of its steps. It is the one that is asked.
    average: Network,
    witness: Network,
    /// The odds by age alone, and the energy of each knot and of all together.
    plain: Odds,
    energies: [Energy; KNOTS + 1],
    /// How far from the plain odds to the witness's the truth lies.
    merit: (f32, Energy),
    steps: u64,
}

impl Model {
    pub(super) fn new(random: &mut fastrand::Rng) -> Self {
        let learner = Network::new(random);
        Self {
            average: learner.clone(),
            learner,
            witness: Network::new(random),
            plain: Odds([PRIOR; KNOTS]),
            energies: Default::default(),
            merit: (0.5, Energy::default()),
            steps: 0,
        }
    }

    pub(super) fn predict(&self, visit: &Visit) -> Odds {
        let odds = self.average.predict(&visit.inputs());
        let trust = ((self.merit.0 - 0.1) * 4.0).clamp(0.0, MOST_TRUST);
        // A shared prefix is unlike all else, and takes no part in the trial.
        if visit.part == Part::Shared { odds } else { self.plain.towards(&odds, trust) }
    }

    pub(super) fn learn(&mut self, visit: &Visit, outcome: Outcome) {
        let inputs = visit.inputs();
        self.learner.learn(&inputs, outcome);
        self.steps += 1;
        if self.steps.is_multiple_of(2) && visit.part != Part::Shared {
            // The visits of one request have one time, and so fall on one side.
            match visit.at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63 {
                0 => self.judge(&inputs, outcome),
                _ => self.witness.learn(&inputs, outcome),
            }
        }
    }

    /// At first the average keeps close, since the learner then gains more than it jitters.
    pub(super) fn end_request(&mut self, requests: u64) {
        self.average.follow(&self.learner, (8.0 / requests as f32).clamp(FOLLOWING, 1.0));
    }

    /// All that training changes.
    pub(super) fn parameters(&mut self) -> impl Iterator<Item = &mut f32> {
        let Self { learner, average, witness, plain, energies, merit, .. } = self;
        let networks = [learner, average, witness].into_iter().flat_map(Network::parameters);
        let energies = energies.iter_mut().chain([&mut merit.1]).map(|energy| &mut energy.0);
        networks.chain(&mut plain.0).chain(energies).chain([&mut merit.0])
    }

    fn judge(&mut self, inputs: &Inputs, outcome: Outcome) {
        let (told, (merit, energy)) = (self.witness.predict(inputs), &mut self.merit);
        let errors = self.plain.towards(&told, *merit).errors(outcome);
        let slope: f32 = (0..KNOTS).map(|at| errors[at] * (told.0[at] - self.plain.0[at])).sum();
        *merit = (*merit + slope * energy.step(slope * slope, 0.1)).clamp(0.0, 1.2);

        let errors = self.plain.errors(outcome);
        let total: f32 = errors.iter().sum();
        let common = total * self.energies[KNOTS].step(total * total, 0.1);
        for ((log, energy), error) in self.plain.0.iter_mut().zip(&mut self.energies).zip(errors) {
            *log += common + error * energy.step(error * error, 0.4);
        }
    }
}
