//! The two I/O engines. Both cut a batch of transfers into pieces, and differ only in the queue
//! that runs them. Dropping an engine waits for the pieces that it has started.

mod piece;
mod ring;
mod threads;

pub(crate) use self::{ring::Ring, threads::Threads};
