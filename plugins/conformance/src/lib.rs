//! The suite that every kvrack backend must pass: the contract of [`Backend`], as checks.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let settings = kvrack_backend::Settings::new("test", Some(16 << 20), serde_json::json!({}));
//! kvrack_conformance::run(&kvrack_mock::MockFactory, &settings).await.assert_passed();
//! # }
//! ```
//!
//! To test a built plugin, through the C interface, run `kvrack plugin test LIBRARY`.
//!
//! [`Backend`]: kvrack_backend::Backend

mod checks;
mod loans;
mod report;
mod runner;
mod sample;
mod subject;
mod watchdog;

pub use report::{Failure, Report, Skip};
pub use runner::run;
#[doc(hidden)]
pub use watchdog::run_watched;
