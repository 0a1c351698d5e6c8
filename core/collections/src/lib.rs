//! Compact collections that the crates of kvrack share.
#![forbid(unsafe_code)]

mod free_space;
mod key_map;

pub use free_space::FreeSpace;
pub use key_map::KeyMap;
