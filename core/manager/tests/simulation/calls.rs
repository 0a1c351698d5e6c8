//! The backend calls in flight. Each parks twice: before it takes effect, and before it answers.

use tokio::sync::oneshot;

use crate::{catalog::RecordId, faults::Fault, world::Millis};

/// Later calls have higher ones.
pub(crate) type CallId = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Device {
    Disk,
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Op {
    Put,
    Get,
    Borrow,
    Contains,
    Remove,
    Touch,
    Hint,
    Scan,
    Flush,
    Resize,
    Close,
}

impl Op {
    pub(crate) fn changes_records(self) -> bool {
        matches!(self, Self::Put | Self::Remove)
    }

    pub(crate) fn reads_records(self) -> bool {
        matches!(self, Self::Get | Self::Borrow)
    }
}

pub(crate) struct Call {
    pub(crate) id: CallId,
    pub(crate) device: Device,
    pub(crate) op: Op,
    pub(crate) records: Vec<RecordId>,
    pub(crate) deadline: Millis,
    pub(crate) fault: Option<Fault>,
    pub(crate) has_taken_effect: bool,
    /// Lets it go on. There is none while it is running.
    pub(crate) gate: Option<oneshot::Sender<()>>,
}

impl Call {
    /// Whether it is parked, and no fault keeps it so.
    pub(crate) fn can_advance(&self, now: Millis) -> bool {
        let is_held = matches!(self.fault, Some(Fault::Stall { until, after_effect })
            if now < until && after_effect == self.has_taken_effect);
        self.gate.is_some() && !is_held
    }

    pub(crate) fn is_overdue(&self, now: Millis) -> bool {
        now >= self.deadline
    }

    pub(crate) fn park(&mut self) -> oneshot::Receiver<()> {
        let (gate, opened) = oneshot::channel();
        self.gate = Some(gate);
        opened
    }
}
