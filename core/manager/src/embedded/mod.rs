//! The manager in this process: one file for each thing that a caller can ask of it.

mod checkpoint;
mod clear;
mod feed;
mod flush;
mod lending;
mod load;
mod lookup;
mod release;
mod resize;
mod service;
mod snapshot;
mod status;
mod store;
mod verify;

pub use self::feed::{Feed, Notice, Placement};
pub(crate) use self::{checkpoint::restore, clear::AbsentStores, flush::close_backends, service::Embedded};
