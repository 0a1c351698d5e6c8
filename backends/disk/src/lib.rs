//! The disk backend: chunks in local folders.
//!
//! It is the store of `kvrack-store` over io_uring, or over threads that call `preadv` and
//! `pwritev`.
//!
//! `docs/backends.md` has its options.

mod backend;
mod engine;

pub use backend::DiskFactory;
