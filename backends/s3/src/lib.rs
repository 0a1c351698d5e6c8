//! The s3 backend: chunks in a bucket that hosts share.
//!
//! | Option | Values | Meaning |
//! |---|---|---|
//! | `bucket`, `prefix` | Text | Where the objects go |
//! | `endpoint`, `region`, `path_style` | A URL, a name, a boolean | Where the store is, and how it is addressed |
//! | `ca_file` | A PEM file | A private CA to trust |
//! | `access_key_id`, `secret_access_key`, `session_token` | Secrets, each also as `_file` | In place of the standard credential chain |
//! | `checksums` | `default`, `when_required` | Whether uploads carry a CRC32 |
//! | `concurrency` | 64 by default | Requests in flight, for each of lookups, reads and writes |
//! | `part_size` | 16 MiB by default | The size of a range or a part |
//!
//! To follow a payload, read `backend`, `upload`, `download` and `lane`, in that order.
#![forbid(unsafe_code)]

mod backend;
mod baseline;
mod body;
mod bucket;
mod client;
mod config;
mod download;
mod failure;
mod format;
mod lane;
mod probe;
mod removal;
mod upload;

pub use backend::S3Factory;
#[doc(hidden)]
pub use baseline::Baseline;
