//! Stores and loads of pages that are on a CUDA device.
//!
//! A call of the driver may block, so a future makes none. It hands each chunk, buffer and all, to
//! a thread of the [device](device), and gets the buffer back once the copy has ended.

mod device;
mod dummy;
mod error;
mod in_flight;
mod pages;
mod pinning;
mod staging;
mod transfer;

pub use self::{
    dummy::DummyEngine,
    pinning::{PinnedPool, pinned_bytes},
};
pub(crate) use self::{
    pages::{OnDevice, synchronize},
    pinning::wait_for_pinning,
    transfer::{Options, Transfer},
};
