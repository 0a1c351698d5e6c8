//! The gds backend: the store of `kvrack-store` over NVIDIA's cuFile (GPUDirect Storage).
//!
//! It takes buffers on the host and on devices. Its files are those of a `disk` tier.
//!
//! | Option | Values | Meaning |
//! |---|---|---|
//! | `path` | A folder, or a list of them. Required | Where the chunks go, spread evenly |
//! | `direct` | `auto`, `true`, `false` | Whether chunks bypass the page cache (O_DIRECT) |
//! | `cufile` | `libcufile.so.0`, or its folder | By default from the loader's path, or from a wheel |
//!
//! To follow a transfer, read `engine`, `lane` and `cufile::batch`, in that order.

mod backend;
mod config;
mod context;
mod cufile;
mod engine;
mod lane;
mod segments;

pub use backend::GdsFactory;
