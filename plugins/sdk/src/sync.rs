//! What the tasks are synchronised with and run on, which loom replaces.

pub(crate) use std::sync::atomic::AtomicBool;

pub(crate) use kvrack_lock::Mutex;
pub(crate) use tokio::runtime::Handle;
