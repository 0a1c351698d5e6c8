//! Moves chunks between an engine's paged memory and the storage manager.
//!
//! A [`Layout`] says where the pages are, [`PagedMemory`] binds it to the engine's allocations, and
//! a [`Connector`] stores and loads blocks of them. Each way is one copy, to or from the pool.
//! The allocations are the host's, or [a CUDA device's](PagedMemory::on_device).
//!
//! A model with several layer groups has a layout, a memory and a namespace for each group, and
//! one connector. [`engine`] has the scheduler's and the workers' logic on top of it.
//!
//! ```
//! use kvrack_connector::{Connector, Layout, PagedMemory};
//! use kvrack_manager::{Config, Manager, Namespace, Wait};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> kvrack_backend::Result<()> {
//! let config = serde_json::json!({"tiers": [{"type": "cpu", "capacity": "64MiB"}]});
//! let builder = Manager::builder(Config::from_value(config)?).backend(kvrack_cpu::CpuFactory);
//! let manager = builder.open().await?;
//! let connector = Connector::new(manager.clone(), 2)?;
//!
//! // 4 layers, each with 100 blocks of 16 tokens and 2 heads of 256 bytes. A chunk is 2 blocks.
//! let layout = Layout::packed("L|BNHC", &[4, 100, 16, 2, 256], 2)?;
//! let mut layers = vec![vec![7; layout.allocation_bytes()]; layout.allocations()];
//! let mut memory = PagedMemory::new(&layout, layers.iter_mut().map(Vec::as_mut_slice))?;
//!
//! let namespace = Namespace::builder("model").layout(layout.name()).chunk_tokens(32).build()?;
//! let chain = namespace.chain(&[1; 64])?;
//! connector.store(&chain, 0..2, &memory, &[9, 4, 5, 70], Wait::ForRoom).await?;
//!
//! let lease = manager.lookup(&chain).await;
//! assert_eq!(connector.load(&lease, 0..2, &mut memory, &[1, 2, 3, 8]).await?, 2);
//! # Ok(()) }
//! ```

mod connector;
pub mod engine;
mod gpu;
mod keeper;
mod layout;
mod memory;

pub use connector::Connector;
pub use gpu::PinnedPool;
#[doc(hidden)]
pub use gpu::{DummyEngine, pinned_bytes};
pub use keeper::PrefixKeeper;
pub use layout::Layout;
pub use memory::PagedMemory;
