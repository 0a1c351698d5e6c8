//! What a chunk is called and how it is stored: namespaces, keys, chains and the record header.
#![forbid(unsafe_code)]

mod chain;
mod chunk;
mod hash;
mod header;
mod namespace;
mod shared;
mod wire;

pub use chain::{Chain, Shard, chain_after, chain_of_keys, key_of_hash, offset, with_tail};
pub use chunk::{Chunk, Staging};
pub use hash::{Owner, Target, key_after};
pub use header::{Meta, Stamp, stored_checksum};
pub use namespace::{Group, Namespace, NamespaceBuilder};
pub use shared::{shared_filter, shared_key};
pub use wire::{decode, encode};
