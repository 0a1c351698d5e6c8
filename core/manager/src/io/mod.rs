//! The calls to backends, and the tasks that make them. None is made under the lock.

mod erase;
mod marks;
mod moves;
mod probe;
mod reader;
mod recovery;
mod repair;
mod room;
mod sampling;
mod serving;
mod shared_lookup;
mod upkeep;
mod upload;
mod writer;

pub(crate) use self::{
    erase::{mark, wipe_pool_later},
    marks::{follow_marks, follow_state_dir, publish_marks, read_marks, save_marks, store_marks},
    moves::{movable, relocate},
    probe::forget_shared,
    reader::{ReadBatch, is_lost, read_all, wait_for},
    recovery::{most_useful_first, recover},
    repair::{copy_down, copy_pinned, renew},
    room::{Need, reserve, reserve_near},
    serving::{Serving, report_use},
    shared_lookup::SharedLookup,
    upkeep::{
        follow_drops, follow_expiry, follow_handovers, follow_losses, follow_policies,
        follow_retirements, save_policies,
    },
    writer::run_writer,
};
