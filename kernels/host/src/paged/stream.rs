//! Copies whose stores bypass the CPU's caches.
//!
//! An ordinary store first reads the line that it overwrites. `memcpy` avoids that only for copies
//! of many megabytes, and a page is far smaller, though all pages together are not.
#![allow(unsafe_code)]

use std::ptr;

use super::Span;
#[cfg(target_arch = "x86_64")]
use super::x86;

/// A way to copy that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Streaming(x86::Vectors),
}

impl Instructions {
    /// Fastest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let available = [Self::Portable].into_iter();
        #[cfg(target_arch = "x86_64")]
        let available = x86::Vectors::available().map(Self::Streaming).chain(available);
        available
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Streaming(vectors) => vectors.name,
        }
    }

    /// When it returns, the stores are ordered like any others.
    ///
    /// # Safety
    ///
    /// Each span suits [`ptr::copy_nonoverlapping`], and no destination overlaps any other range.
    pub(super) unsafe fn copy(self, spans: impl Iterator<Item = Span>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Portable => spans.for_each(|s| ptr::copy_nonoverlapping(s.from, s.to, s.len)),
                #[cfg(target_arch = "x86_64")]
                Self::Streaming(vectors) => vectors.copy(spans),
            }
        }
    }
}
