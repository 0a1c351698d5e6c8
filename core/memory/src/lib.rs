//! The pool: the host memory that every chunk passes through.
//!
//! It is a list of sealed memfd segments, so that other processes can map it and devices can
//! register it. It grows on demand, in the background, up to its capacity.

mod block;
pub mod elastic;
mod fence;
mod image;
mod mapping;
mod placement;
mod pool;
mod ram;
mod residue;
mod resize;
mod space;
mod view;
mod wipe;

pub use fence::Fence;
pub use image::{Adopted, Extent, PoolImage};
pub use placement::{Numa, current_node};
pub use pool::{Pool, PoolOptions, Shortage, Usage};
pub use ram::memory_limit;
pub use view::{Loan, View};
