//! Streaming stores on x86-64.
#![allow(unsafe_code)]

use std::{
    arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_stream_si256, _mm512_loadu_si512,
        _mm512_stream_si512,
    },
    array, ptr,
};

use super::Span;

const LINE: usize = 64;

/// In a shorter span, the partial lines at the ends cost more than streaming saves.
const SHORTEST: usize = 4 * LINE;

/// How many spans ahead an address is first touched, so that its translation is there in time.
const LOOKAHEAD: usize = 3;
/// The CPU notices no stream in a span of one page, so all of that is prefetched.
const PAGE: usize = 4096;

/// Vector instructions that this CPU has been found to have.
#[derive(Clone, Copy, Debug)]
pub(super) struct Vectors {
    pub(super) name: &'static str,
    /// Streams whole lines to a destination that starts on one. With each line it prefetches one
    /// from the second argument, which may be any address.
    stream: unsafe fn(Span, *const u8),
    /// How much of the next span is fetched ahead. The CPU cannot guess where a page is, and needs
    /// about this much of it to notice a stream.
    ahead: usize,
    /// How far the prefetches run ahead within a span.
    lead: usize,
}

impl Vectors {
    const WIDE: Self = Self { name: "avx512", stream: avx512, ahead: 4096, lead: 4096 };
    /// On Zen 3, a lead slows the copy by up to a fifth.
    const NARROW: Self = Self { name: "avx2", stream: avx2, ahead: 1024, lead: 0 };

    /// Widest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let wide = is_x86_feature_detected!("avx512f").then_some(Self::WIDE);
        let narrow = is_x86_feature_detected!("avx2").then_some(Self::NARROW);
        wide.into_iter().chain(narrow)
    }

    /// # Safety
    ///
    /// That of [`Instructions::copy`](super::stream::Instructions::copy).
    pub(super) unsafe fn copy(self, spans: impl Iterator<Item = Span>) {
        let mut spans = spans.inspect(touch_ends).fuse();
        let mut coming: [_; LOOKAHEAD] = array::from_fn(|_| spans.next());
        while let Some(span) = coming[0] {
            coming =
                array::from_fn(|at| coming.get(at + 1).copied().unwrap_or_else(|| spans.next()));
            // SAFETY: the caller's promise. Nothing touches a destination again before the fence.
            unsafe { self.copy_one(span, coming[0].unwrap_or(span)) };
        }
        // No lock or atomic is bound to publish streaming stores. Only their own thread's fence is.
        // SAFETY: every x86-64 CPU has SSE.
        unsafe { _mm_sfence() };
    }

    unsafe fn copy_one(self, Span { from, to, len }: Span, next: Span) {
        if len < SHORTEST {
            // SAFETY: the caller's promise.
            return unsafe { ptr::copy_nonoverlapping(from, to, len) };
        }
        // Partial lines take ordinary stores, which would hold up the stream while they miss.
        for edge in [next.to, next.to.wrapping_add(next.len)] {
            if !edge.addr().is_multiple_of(LINE) {
                prefetch(edge);
            }
        }
        let head = to.addr().wrapping_neg() % LINE;
        let tail = len - (len - head) % LINE;
        let ahead = if next.len <= PAGE { PAGE } else { self.ahead };
        let last = tail - ahead.min(tail - head);
        // SAFETY: the four parts tile the span, the middle two are whole lines of the destination,
        // and the CPU has the instructions.
        unsafe {
            let part = |start, end: usize| Span {
                from: from.add(start),
                to: to.add(start),
                len: end - start,
            };
            ptr::copy_nonoverlapping(from, to, head);
            (self.stream)(part(head, last), from.wrapping_add(head + self.lead));
            (self.stream)(part(last, tail), next.from);
            ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
        }
    }
}

#[inline(always)]
fn touch_ends(&Span { from, to, len }: &Span) {
    let last = len.saturating_sub(1);
    [from, from.wrapping_add(last), to.wrapping_add(last).cast_const()]
        .into_iter()
        .for_each(prefetch);
}

#[inline(always)]
fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 CPU has SSE, and a prefetch of any address is harmless.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
}

#[target_feature(enable = "avx512f")]
unsafe fn avx512(Span { from, to, len }: Span, ahead: *const u8) {
    for at in (0..len / LINE).map(|line| line * LINE) {
        prefetch(ahead.wrapping_add(at));
        // SAFETY: the line is within the span, and aligned in the destination.
        unsafe { _mm512_stream_si512(to.add(at).cast(), _mm512_loadu_si512(from.add(at).cast())) };
    }
}

/// Takes two lines at a time. A load can wait for an earlier store to the same place in another
/// 4 KiB page, which halves the speed when the destination is a few bytes further into its page.
#[target_feature(enable = "avx2")]
unsafe fn avx2(Span { from, to, len }: Span, ahead: *const u8) {
    let pairs = len - len % (2 * LINE);
    // SAFETY: the pairs and the odd line tile the span, whose destination is whole lines.
    unsafe {
        for at in (0..pairs).step_by(2 * LINE) {
            avx2_lines::<2>(from.add(at), to.add(at), ahead.wrapping_add(at));
        }
        if pairs < len {
            avx2_lines::<1>(from.add(pairs), to.add(pairs), ahead.wrapping_add(pairs));
        }
    }
}

/// Loads all the lines before it stores any.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn avx2_lines<const LINES: usize>(from: *const u8, to: *mut u8, ahead: *const u8) {
    // SAFETY: the caller's promise that both have this many lines, and that `to` starts on one.
    unsafe {
        let lines = from.cast::<[[__m256i; 2]; LINES]>().read_unaligned();
        for (line, [low, high]) in lines.into_iter().enumerate() {
            prefetch(ahead.wrapping_add(line * LINE));
            _mm256_stream_si256(to.add(line * LINE).cast(), low);
            _mm256_stream_si256(to.add(line * LINE + LINE / 2).cast(), high);
        }
    }
}
