//! One tier. [`Tier`] makes the calls to its backend. The other types are plain data under the
//! manager's lock, and know nothing of other tiers.

mod counters;
mod deadline;
mod debts;
mod handle;
mod health;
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
    health::{Access, Health},
    queue::{Call, Reply, WriteQueue},
    reads::{PendingRead, Reads},
    refusals::{Refusal, Refusals},
    scan::{purge, scan},
    seen::Seen,
    segments::Segments,
    shared::SharedView,
};
