//! What a test has told a mock to do, and what the mock has seen.

use std::collections::{HashMap, HashSet};

use kvrack_backend::Key;

use crate::{Fault, Gate, Op, gate::Barrier};

#[derive(Default)]
pub(crate) struct Script {
    counts: HashMap<Op, u64>,
    gates: Vec<(Op, Barrier)>,
    /// With no key, the faults strike every item.
    faults: HashMap<(Op, Option<Key>), HashSet<Fault>>,
    /// Hung calls wait here. Healing opens it, and puts a new one in its place.
    pub(crate) hang: Barrier,
    /// Whether the seeded faults have ended.
    pub(crate) healed: bool,
}

impl Script {
    pub(crate) fn fail(&mut self, op: Op, key: Option<Key>, fault: Fault) {
        self.faults.entry((op, key)).or_default().insert(fault);
    }

    pub(crate) fn heal(&mut self) {
        self.faults.clear();
        std::mem::take(&mut self.hang).open();
        self.healed = true;
    }

    pub(crate) fn gate(&mut self, op: Op) -> Gate {
        let barrier = Barrier::default();
        self.gates.push((op, barrier.clone()));
        Gate(barrier)
    }

    pub(crate) fn count(&self, op: Op) -> u64 {
        self.counts.get(&op).copied().unwrap_or(0)
    }

    /// Counts a call's items, and gives the gates that hold it.
    pub(crate) fn arrive(&mut self, op: Op, items: u64) -> Vec<Barrier> {
        *self.counts.entry(op).or_default() += items;
        self.gates.retain(|(_, barrier)| !barrier.is_open());
        let holding = self.gates.iter().filter(|(gated, _)| *gated == op);
        holding.map(|(_, barrier)| barrier.clone()).inspect(|gate| gate.arrive(items)).collect()
    }

    pub(crate) fn faults(&self, op: Op, key: Option<Key>) -> impl Iterator<Item = Fault> {
        let sets = [None, key].map(|key| self.faults.get(&(op, key)));
        sets.into_iter().flatten().flatten().copied()
    }
}
