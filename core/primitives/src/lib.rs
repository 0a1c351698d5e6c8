//! Small, quick parts for those who build on a KV cache. The manager's own lookup is [`fold`] and
//! [`unfold`] over a [`Bitmap`].
//!
//! ```
//! # mod kvrack { pub use kvrack_primitives as primitives; }
//! use kvrack::primitives::{Bitmap, fold, unfold};
//!
//! // One rank and 4 chunks. Full attention has them all, and recurrent state only the third.
//! let windows = [None, Some(1)];
//! let mut found = Bitmap::new(8);
//! found.set_range(0..4);
//! found.set(4 + 2);
//! let hit = fold(&found, 4, 1, &windows)?.highest_set_bit();
//! assert_eq!(hit, Some(3));
//! assert_eq!(unfold(3, 4, 1, &windows)?.to_string(), "11100010");
//! # Ok::<(), kvrack_backend::Error>(())
//! ```
#![forbid(unsafe_code)]

mod bitmap;
mod fold;
mod matcher;
mod notifier;
mod ttl_lock;

pub use bitmap::Bitmap;
pub use fold::{fold, unfold};
pub use matcher::{ParallelPatternMatcher, RangePatternMatcher};
pub use notifier::PeriodicEventNotifier;
pub use ttl_lock::TtlLock;
