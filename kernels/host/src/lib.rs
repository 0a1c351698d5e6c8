//! Copy and checksum kernels for host memory. They know nothing of storage.
//!
//! [`Strides`] say where each block of an engine's memory is, [`Pages`] bind them to allocations,
//! and a [`Copier`] moves chosen blocks to and from one contiguous chunk.
//!
//! ```
//! use kvrack_kernels::{Axis, Copier, Pages, Strides};
//!
//! // Two layers of three blocks. A page is two bytes, padded to three.
//! let (mut first, mut second) = (*b"ab.cd.ef.", *b"AB.CD.EF.");
//! let strides = Strides::new(2, 0, &[], Axis { len: 3, stride: 3 }, &[], 2)?;
//! let pages = Pages::new(strides, [&mut first[..], &mut second[..]])?;
//! let mut chunk = [0; 8];
//! Copier::new(1)?.gather(&pages, &[2, 0], &mut chunk)?.finish();
//! assert_eq!(&chunk, b"efabEFAB");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checksum;
mod paged;
mod row_sums;

pub use checksum::checksum;
pub use paged::{Axis, Copier, Pages, Refusal, Run, Strides, Transfer};
pub use row_sums::row_sums;
