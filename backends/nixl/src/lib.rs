//! The nixl backend: chunks in local folders, moved by one of NIXL's file plugins.
//!
//! It is the store of `kvrack-store` over a NIXL agent. NIXL is loaded when a tier opens.
//!
//! | Option | Values | Meaning |
//! |---|---|---|
//! | `path`, `direct` | As for `disk` | Where the chunks go, and whether with O_DIRECT |
//! | `plugin` | `POSIX` (default), `GDS`, `GDS_MT`, or another name | NIXL's plugin |
//! | `params` | Keys with values | The plugin's parameters |
//! | `library` | A file or a folder | Where `libnixl_capi.so` is |
//! | `cufile`, `cudart` | The same | Where `libcufile.so.0` and `libcudart.so.13` are, for `GDS` and `GDS_MT` |
//!
//! To follow a payload, read `engine`, `piece`, `pump` and `session`, in that order.

mod backend;
mod baseline;
mod config;
mod engine;
mod library;
mod piece;
mod plugin;
mod pump;
mod session;

pub use backend::NixlFactory;
#[doc(hidden)]
pub use baseline::Baseline;
