//! A backend for tests: as slow, as small and as faulty as it is told to be.
//!
//! [`MockFactory`] is `type: mock` in a config. A [`Mock`] reads the same options, and is also a
//! handle through which a test sets faults, holds calls and looks at the records.
//!
//! | Option | Default | Meaning |
//! |---|---|---|
//! | `latency` | `0s` | Added to every call |
//! | `read_throughput`, `write_throughput` | no limit | A size, moved each second by all calls together |
//! | `capacity` | the tier's | Past it, a put or a growth fails as [`Full`](kvrack_backend::ErrorKind::Full) |
//! | `faults.error`, `.hang`, `.short_read`, `.damage`, `.late` | 0 | The chance of that [`Fault`] for each key of a call, from 0 to 1 |
//! | `late_by` | `30s` | How long a late call takes |
//! | `lends` | `false` | Whether it lends records. A loan is a copy, and meets the gates and faults of a get |
//! | `seed` | 0 | The same seed and the same calls give the same faults |
//!
//! Seeded faults spare scans, flushes and resizes. Delays run on the clock of tokio, so under a paused one
//! they take no time.
//!
//! ```
//! # mod kvrack { pub use {kvrack_backend as backend, kvrack_mock as mock}; }
//! use kvrack::backend::{BufferMut, Factory, Header, Key, Read, Record, Settings};
//! use kvrack::mock::{Fault, Mock, Op};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> kvrack_backend::Result<()> {
//! let mock = Mock::new("flaky");
//! let backend = mock.open(&Settings::new("tier", None, serde_json::json!({}))).await?;
//! let key = Key::new([1; 32]);
//! let record = Record { key, header: Header::default(), payload: vec![7; 100].into() };
//!
//! // Hold a write at a known point, with no sleep.
//! let gate = mock.gate(Op::Put);
//! let (stored, ()) = tokio::join!(backend.put(vec![record]), async {
//!     gate.arrived(1).await;
//!     assert!(mock.keys().is_empty());
//!     gate.open();
//! });
//! assert!(stored[0].is_ok());
//!
//! // Fail reads, then let them work again.
//! let read = || vec![Read { key, into: BufferMut::zeroed(100) }];
//! mock.fail(Op::Get, Fault::Error);
//! assert!(backend.get(read()).await[0].is_err());
//! mock.heal();
//! assert!(matches!(backend.get(read()).await[0], Ok(Some(_))));
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod backend;
mod config;
mod fault;
mod gate;
mod handle;
mod link;
mod records;
mod script;

pub use fault::{Fault, Op};
pub use gate::Gate;
pub use handle::{Mock, MockFactory};
