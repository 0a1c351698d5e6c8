//! Borrowed memory, and the one checked way to read it.

use std::{ptr, slice};

use abi_stable::StableAbi;

/// Borrowed bytes. Text is UTF-8, with no terminator.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Bytes {
    /// May be null if `len` is 0.
    pub data: *const u8,
    /// How many bytes there are.
    pub len: usize,
}

impl Bytes {
    /// No bytes.
    pub const EMPTY: Self = Self { data: ptr::null(), len: 0 };

    /// Points at `bytes`, which must outlive every use of the result.
    pub const fn new(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr(), len: bytes.len() }
    }

    /// The bytes, unless the pointer is null or there are more than `limit`.
    ///
    /// # Safety
    ///
    /// As for [`view`].
    pub unsafe fn get<'a>(self, limit: usize) -> Option<&'a [u8]> {
        // SAFETY: the caller's promise.
        unsafe { view(self.data, self.len, limit) }
    }
}

/// An array from the other side, unless it is null, misaligned or longer than `limit`.
/// An empty one may have any pointer.
///
/// # Safety
///
/// A pointer that passes those checks must point at `count` values that do not change during `'a`.
pub unsafe fn view<'a, T>(start: *const T, count: usize, limit: usize) -> Option<&'a [T]> {
    if count == 0 {
        return Some(&[]);
    }
    let limit = limit.min(isize::MAX.unsigned_abs() / size_of::<T>().max(1));
    if start.is_null() || !start.is_aligned() || count > limit {
        return None;
    }
    // SAFETY: checked above as far as can be, and the rest is the caller's promise.
    Some(unsafe { slice::from_raw_parts(start, count) })
}
