//! The `cpu` backend: chunks in RAM.
//!
//! Linked in, it keeps the pool's own buffers and hands them out again, so a chunk is never
//! copied. As a plugin it keeps copies. It has no options.
#![forbid(unsafe_code)]

mod backend;

pub use backend::CpuFactory;
