//! The `mmap` backend: chunks in mapped blobs, lent with no copy.
//!
//! A record is a page of a blob, and a blob is a file in a folder or anonymous memory.
//! `docs/mmap-format.md` describes the files. To follow a record, read `backend`, `store` and
//! `space`, in that order.

mod backend;
mod blob;
mod claims;
mod config;
mod folder;
mod head;
mod index;
mod mapping;
mod page;
mod recovery;
mod space;
mod store;
mod watcher;

pub use backend::MmapFactory;
