//! The on-disk format and its allocator, over an I/O engine.
//!
//! [`open`] makes a persistent [`Backend`](kvrack_backend::Backend) of some folders. The store
//! decides where each payload lies and keeps the table that finds it again. An [`IoEngine`] only
//! moves payloads between buffers and files. `docs/disk-format.md` describes the files.
//!
//! To follow a record, read `backend`, `payloads` and `store`, in that order. The `mmap`
//! backend has a format of its own, and shares [`LockedFolder`] and the free functions.
#![forbid(unsafe_code)]

mod backend;
mod batch;
mod block_set;
mod config;
mod data;
mod deadline;
mod drives;
mod engine;
mod extent;
mod folder;
mod format;
mod health;
mod index;
mod ledger;
mod locked;
mod parts;
mod payloads;
mod recovery;
mod resize;
mod room;
mod space;
mod startup_check;
mod store;
mod table;
mod task;
mod tmpfs;
mod transfers;
mod wipe;

pub use backend::open;
pub use batch::{Batch, Direction, Payload, Transfer};
pub use config::{Config, no_capacity, room_for};
pub use engine::IoEngine;
pub use folder::is_disk_file;
pub use locked::{LockedFolder, new_store_id, split_file_name};
pub use task::blocking;
