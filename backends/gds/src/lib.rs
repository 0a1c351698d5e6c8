//! The gds backend: the store of `kvrack-store` over NVIDIA's cuFile (GPUDirect Storage).
//!
//! It takes buffers on the host and on devices. Its files are those of a `disk` tier.
//!
//! `docs/backends.md` has its options.
//!
//! To follow a transfer, read `engine`, `runner` and `cufile::batch`, in that order.

mod backend;
mod context;
mod cufile;
mod engine;
mod runner;
mod segments;

pub use backend::GdsFactory;
