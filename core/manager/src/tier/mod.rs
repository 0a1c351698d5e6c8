//! One tier. [`Tier`] makes the calls to its backend. The other types are plain data under the
//! manager's lock, and know nothing of other tiers.

mod counters;
mod deadline;
mod debts;
mod handle;
mod heads;
mod health;
mod marks_record;
mod pace;
mod queue;
mod reads;
mod refusals;
mod scan;
mod seen;
mod segments;
mod shared;

pub(crate) use self::{
    counters::{Counters, Errors, Histogram, name_of},
    deadline::{CALL_BYTES, Outcome, blocking, pass_over, within},
    debts::Debts,
    handle::{PROBE_KEY, Tier},
    heads::{Head, Question},
    health::{Access, Health},
    marks_record::{MarksRecord, only},
    queue::{Call, Reply, WriteQueue},
    reads::{PendingRead, Reads},
    refusals::{Refusal, Refusals},
    scan::{Scanned, list, purge, scan},
    seen::Seen,
    segments::Segments,
    shared::SharedView,
};
