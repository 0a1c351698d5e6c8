//! A prefix cache that is exact to the token, for a model that runs on the CPU.
//!
//! A [`PrefixCache`] finds the longest cached prefix of a prompt. The [`Sequence`] that it gives
//! attends to those pages where they lie, and keeps new tokens in pages of its own until it
//! publishes them. Pages are ordinary records, so the manager alone leases and evicts them.
#![forbid(unsafe_code)]

mod cache;
mod forest;
mod geometry;
mod hold;
mod listed;
mod publish;
mod sequence;
mod tree;

pub use cache::PrefixCache;
pub use geometry::Geometry;
pub use kvrack_attention::Dtype;
pub use sequence::Sequence;
