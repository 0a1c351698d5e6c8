//! What the calls in flight are synchronised with, which loom replaces.

pub(crate) use std::sync::atomic::AtomicBool;

pub(crate) use futures_util::task::AtomicWaker;
pub(crate) use kvrack_lock::Mutex;
