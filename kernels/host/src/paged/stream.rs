//! Copies whose stores bypass the CPU's caches.
//!
//! An ordinary store first reads the line that it overwrites. `memcpy` avoids that only for copies
//! of many megabytes, and a page is far smaller, though all pages together are not.
#![allow(unsafe_code)]

use std::ptr;

/// A way to copy that this CPU has. Only [`available`](Self::available) makes a streaming one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Instructions {
    pub(super) name: &'static str,
    /// Streams this many whole lines to a destination that starts on one.
    stream: Option<unsafe fn(*const u8, *mut u8, usize)>,
}

const LINE: usize = 64;

/// In a shorter run, the partial lines at the ends cost more than streaming saves.
const SHORTEST_STREAM: usize = 4 * LINE;

impl Instructions {
    pub(super) const PLAIN: Self = Self { name: "portable", stream: None };

    /// Fastest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx512f")
                .then_some(Self { name: "avx512", stream: Some(x86::avx512) }),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx2")
                .then_some(Self { name: "avx2", stream: Some(x86::avx2) }),
            Some(Self::PLAIN),
        ]
        .into_iter()
        .flatten()
    }

    /// Makes each copy, given as source, destination and length. When it returns, the stores are
    /// ordered like any others.
    ///
    /// # Safety
    ///
    /// Each copy suits [`ptr::copy_nonoverlapping`], and no destination overlaps any other range.
    pub(super) unsafe fn copy_all(self, copies: impl Iterator<Item = (*const u8, *mut u8, usize)>) {
        for (from, to, len) in copies {
            let Some(stream) = self.stream.filter(|_| len >= SHORTEST_STREAM) else {
                // SAFETY: the caller's promise.
                unsafe { ptr::copy_nonoverlapping(from, to, len) };
                continue;
            };
            let head = to.addr().wrapping_neg() % LINE;
            let lines = (len - head) / LINE;
            let tail = head + lines * LINE;
            // SAFETY: the three parts tile `len`, the middle one starts on a line, and `available`
            // has found the instructions. Nothing touches the lines again before the fence.
            unsafe {
                ptr::copy_nonoverlapping(from, to, head);
                stream(from.add(head), to.add(head), lines);
                ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
            }
        }
        // No lock or atomic is bound to publish streaming stores. Only their own thread's fence is.
        #[cfg(target_arch = "x86_64")]
        if self.stream.is_some() {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        _mm256_loadu_si256, _mm256_stream_si256, _mm512_loadu_si512, _mm512_stream_si512,
    };

    use super::LINE;

    #[target_feature(enable = "avx512f")]
    pub(super) unsafe fn avx512(from: *const u8, to: *mut u8, lines: usize) {
        for at in (0..lines).map(|line| line * LINE) {
            // SAFETY: both ranges have `lines` lines, and `to` starts on one.
            unsafe {
                _mm512_stream_si512(to.add(at).cast(), _mm512_loadu_si512(from.add(at).cast()))
            };
        }
    }

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn avx2(from: *const u8, to: *mut u8, lines: usize) {
        for at in (0..lines * 2).map(|half| half * (LINE / 2)) {
            // SAFETY: both ranges have `lines` lines, and `to` starts on one.
            unsafe {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()))
            };
        }
    }
}
