//! The I/O engine. It cuts a batch of transfers into pieces, which a ring or threads then run.
//! Dropping it waits for the pieces that it has started.

mod folders;
mod piece;
mod ring;
mod threads;

pub(crate) use self::folders::Engine;
