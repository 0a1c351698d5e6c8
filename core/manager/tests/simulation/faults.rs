//! What can go wrong with a call, and how often it does.

use fastrand::Rng;

use crate::{
    calls::Op,
    setup::{Setup, one_of},
    world::Millis,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    ErrorBefore,
    ErrorAfter,
    /// The item at this position fails, and has no effect.
    ItemError(usize),
    /// There is no room for the items from this position on.
    Full(usize),
    /// The item at this position is read with a flipped bit.
    DamagedRead(usize),
    /// The item at this position is read without its end.
    ShortRead(usize),
    /// The call waits, either to take effect or to answer.
    Stall {
        until: Millis,
        after_effect: bool,
    },
}

/// How unhealthy a device is at present.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FaultRates {
    /// Of a hundred calls that read or ask.
    reads: u8,
    /// Of a hundred calls that change something.
    writes: u8,
}

impl FaultRates {
    pub(crate) fn draw(random: &mut Rng) -> Self {
        let rate = one_of(random, &[0, 5, 15, 30, 30, 50, 50, 100]);
        let (reads, writes) = one_of(random, &[(rate, rate), (rate, rate), (rate, 0), (0, rate)]);
        Self { reads, writes }
    }

    /// The fault, if any, of a call with `items` that begins `now`.
    pub(crate) fn fault(
        self,
        random: &mut Rng,
        setup: &Setup,
        op: Op,
        items: usize,
        now: Millis,
    ) -> Option<Fault> {
        let is_write = op.changes_records() || matches!(op, Op::Flush | Op::Resize | Op::Touch);
        if random.u8(..100) >= if is_write { self.writes } else { self.reads } {
            return None;
        }
        let (item, after_effect) = (random.usize(..items.max(1)), random.bool());
        let timeout = setup.timeout;
        let delay = one_of(random, &[timeout / 2, timeout - 1, timeout, 2 * timeout, 5 * timeout]);
        Some(match random.u8(..32) {
            0 => Fault::Stall { until: Millis::MAX, after_effect },
            1..4 => Fault::Stall { until: now + delay, after_effect },
            4..12 if op.reads_records() => Fault::DamagedRead(item),
            12..17 if op.reads_records() => Fault::ShortRead(item),
            4..17 if op == Op::Put && setup.disk_fills_up => Fault::Full(item),
            _ => one_of(random, &[Fault::ErrorBefore, Fault::ErrorAfter, Fault::ItemError(item)]),
        })
    }
}
