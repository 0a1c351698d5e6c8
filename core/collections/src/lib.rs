//! Compact collections that the crates of kvrack share.
#![forbid(unsafe_code)]

mod free_space;
mod interner;
mod key_map;
mod paged;

pub use free_space::FreeSpace;
pub use interner::{Interned, Interner};
pub use key_map::KeyMap;
pub use paged::{PagedVec, SparseArray};
