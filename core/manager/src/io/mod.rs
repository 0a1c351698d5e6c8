//! The calls to backends, and the tasks that make them. None is made under the lock.

mod moves;
mod probe;
mod reader;
mod recovery;
mod repair;
mod room;
mod shared_lookup;
mod upkeep;
mod writer;

pub(crate) use self::{
    moves::{movable, relocate},
    reader::{ReadBatch, is_lost, read_all},
    recovery::{most_useful_first, recover},
    repair::{copy_down, renew},
    room::{Need, reserve},
    shared_lookup::SharedLookup,
    upkeep::{follow_drops, follow_expiry, follow_retirements},
    writer::run_writer,
};
