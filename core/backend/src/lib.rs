//! All that the author of a backend, a listener or an eviction policy sees of kvrack.
//!
//! **A backend only stores bytes.** The manager owns keys, checksums, capacity, eviction,
//! deadlines and recovery. A [`Backend`] maps a [`Key`] to a small opaque [`Header`] and a payload,
//! and its [`Factory`] makes one from a tier's [`Settings`].
//!
//! What these pages show is kept in later versions. A trait gains only methods that have a default,
//! and a struct that can be written as a literal never gains a field. What they do not show is for
//! kvrack's own crates, and may change in any release.

mod backend;
mod buffer;
mod error;
mod factory;
mod info;
mod key;
mod listener;
mod options;
#[doc(hidden)]
pub mod peers;
mod policy;
mod record;
mod segment;

pub use async_trait::async_trait;
pub use serde_json;

pub use backend::Backend;
pub use buffer::{ALIGNMENT, Buffer, BufferMut, Memory, Placement};
pub use error::{Error, ErrorKind, Result};
pub use factory::{Description, Factory, Settings};
pub use info::{Capability, Footprint, Info, MAX_PAYLOAD, Storage};
pub use key::{Key, KeyFilter};
pub use listener::{Change, Event, Listener, ListenerFactory, Reason};
pub use options::{Options, Secret};
#[doc(hidden)]
pub use options::{did_you_mean, parse_size, resolve_path, show_size};
pub use policy::{Candidate, ChunkId, Completion, EvictionPolicy, Parent};
pub use record::{Cursor, Found, Header, Hint, Listing, Page, Purged, Read, Record};
pub use segment::{Location, Segment};
