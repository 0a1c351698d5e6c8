//! The manager in this process: one file for each thing that a caller can ask of it.

mod checkpoint;
mod clear;
mod explain;
mod feed;
mod flush;
mod lending;
mod load;
mod lookup;
mod pin;
mod prefetch;
mod release;
mod resize;
mod service;
mod snapshot;
mod status;
mod store;
mod usage;
mod verify;

pub(crate) use self::{
    checkpoint::restore, clear::AbsentStores, flush::close_backends, pin::Pinner, service::Embedded,
};
pub use self::{
    feed::{Feed, Notice, Placement},
    usage::tenant_name,
};
