//! Gather and scatter between an engine's paged memory and a contiguous chunk.

mod copier;
mod pages;
mod stream;
mod strides;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;

pub use copier::{Copier, Transfer};
pub use pages::Pages;
pub use strides::{Axis, Run, Strides};

/// One run of bytes to copy.
#[derive(Clone, Copy)]
struct Span {
    from: *const u8,
    to: *mut u8,
    len: usize,
}

/// Why a description or a copy cannot be right, with the numbers. Nothing was copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}
