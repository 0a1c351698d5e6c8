//! Virtual memory for models that share a host or a GPU: addresses stay fixed while physical pages
//! come and go.
//!
//! A [`PageBudget`] counts a device's pages, and a [`Mapper`] maps them into a [`Region`]. A
//! [`PageAllocator`] gives out KV blocks there, and a [`Model`] adds weights, sleep and wake.
//!
//! ```
//! use std::{sync::Arc, time::Duration};
//! # use kvrack_memory as kvrack;
//! use kvrack::elastic::{HostMapper, KvOptions, Model, PageBudget};
//!
//! let (mapper, budget) = (Arc::new(HostMapper::new()), PageBudget::new(6));
//! // 4 MiB of weights, and 2 layers of 1,024 blocks of 64 KiB.
//! let options = KvOptions::new(2, 1024, 64 << 10);
//! let first = Model::new(mapper.clone(), &budget, 4 << 20, &options)?;
//! let second = Model::new(mapper, &budget, 4 << 20, &options)?;
//!
//! first.wake()?;
//! let blocks = first.kv().allocate(3)?;
//! assert!(second.wake().is_err());
//!
//! first.sleep(Duration::from_secs(5))?;
//! second.wake()?;
//! assert!(!first.kv().holds(blocks[0]));
//! # Ok::<(), kvrack_backend::Error>(())
//! ```

// The `loom` test compiles most of these files again, beside a `sync` of its own. So they take
// locks and threads from `sync` alone, and name each other by `super`.
mod allocator;
mod books;
mod budget;
mod cuda;
mod faulty;
mod host;
mod lease;
mod mapper;
mod model;
mod options;
mod pager;
mod region;
pub(crate) mod reservation;
mod sync;
mod wake;

pub use allocator::{KvUsage, PageAllocator};
pub use books::Block;
pub use budget::{BudgetUsage, PageBudget, Pages};
pub use cuda::CudaMapper;
pub use faulty::FaultyMapper;
pub use host::HostMapper;
pub use lease::MappingLease;
pub use mapper::Mapper;
pub use model::{Model, Paused};
pub use options::KvOptions;
pub use region::Region;
pub use wake::{Worker, wake};
