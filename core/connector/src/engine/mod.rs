//! What any inference engine needs around a [`Connector`](crate::Connector).
//!
//! An engine has one [`Scheduler`], and a [`Worker`] on each rank. Each step, the scheduler makes
//! a [`Plan`] that the engine carries to all workers, and the engine carries their [`Report`]s
//! back. All methods are for the engine's own thread, and the work runs on a tokio runtime.
//!
//! The ranks may be on several hosts, each with a manager of its own. The scheduler then sends its
//! lookups for the other hosts in a plan, and their answers come back as reports.
//!
//! A prefiller can [hand a whole prompt over](Handover) to a decoder, its last partial block included.
//!
//! Two rules keep the engine's blocks safe:
//!
//! - The engine leaves the blocks of a load alone until every rank has reported it, even if its
//!   request is aborted.
//! - The engine reuses no block that [`Scheduler::take_pins`] holds. So a save goes on through a
//!   preemption or an abort, and no step waits for it.

mod blocking;
mod geometry;
mod group;
mod handover;
mod hints;
mod hosts;
mod ledger;
mod lookup;
mod plan;
mod prompt;
mod ranks;
mod scheduler;
mod shared;
mod views;
mod waiting;
mod worker;

#[doc(hidden)]
pub use blocking::BlockingWorker;
pub use geometry::{Boundary, Geometry};
pub use group::{Group, Kind, NULL_BLOCK};
pub use handover::Page;
pub use hints::Hint;
pub use ledger::Pins;
pub use lookup::Supply;
pub use plan::{Plan, Report};
pub use prompt::{Handover, Input, Prompt, Role, chain_of_text, is_keyed_by_tokens};
pub use ranks::Ranks;
pub use scheduler::Scheduler;
pub use shared::SharedMemory;
pub use views::LayerView;
pub use worker::{Finished, Worker};
