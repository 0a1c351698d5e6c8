//! The disk backend: chunks in local folders.
//!
//! It is the store of `kvrack-store` over io_uring, or over threads that call `preadv` and
//! `pwritev`.
//!
//! | Option | Values | Meaning |
//! |---|---|---|
//! | `path` | A folder, or a list of them. Required | Where the chunks go, spread evenly |
//! | `direct` | `auto`, `true`, `false` | Whether chunks bypass the page cache (O_DIRECT) |
//! | `io` | `auto`, `uring`, `threads` | How chunks are read and written |
//!
//! With `auto`, the default, a refusal by the system is a notice. Otherwise it stops start-up.

mod backend;
mod config;
mod engine;

pub use backend::DiskFactory;
