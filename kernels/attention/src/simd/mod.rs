//! The few vector operations that the kernels are written over, once for each instruction set.
//!
//! All of the crate's `unsafe` is here. A value of a [`Simd`] type is the proof that the CPU has
//! its instructions, so its methods are safe.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub(crate) mod neon;
pub(crate) mod portable;

use std::{f32::consts::LN_2, slice};

use crate::Dtype;

/// Bytes of the widest vector.
const WIDEST: usize = 64;

/// An instruction set. Code that uses it must be inlined all the way into [`Simd::enabled`], or
/// each operation becomes a call. So the kernels have loops where closures would be shorter.
///
/// # Safety
/// `Vector` must consist of exactly `LANES` f32, of any bits.
pub(crate) unsafe trait Simd: Copy + Send + Sync {
    type Vector: Copy + Send + Sync;
    const NAME: &str;
    /// 4, 8 or 16.
    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();

    /// Runs `work` in a function that is compiled for these instructions.
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, x: f32) -> Self::Vector;
    /// Widens the `LANES` numbers that `bytes` begins with.
    fn load(self, dtype: Dtype, bytes: &[u8]) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// With a NaN, either of the two.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// In each lane, `if a < b { yes } else { no }`.
    fn if_less(self, a_b: [Self::Vector; 2], yes: Self::Vector, no: Self::Vector) -> Self::Vector;
    /// Shifts each lane's lowest bits into the place of its exponent.
    fn to_exponent(self, a: Self::Vector) -> Self::Vector;
    /// In lane `i`, the sum of the lanes of the `i`th vector. Only the first `LANES` are read.
    fn sums(self, vectors: &[[Self::Vector; 4]; 4]) -> Self::Vector;

    /// Asks for the cache line at an address, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Whether `load_pair` gives the even numbers in one vector and the odd ones in the other.
    #[inline(always)]
    fn splits_pairs(_dtype: Dtype) -> bool {
        false
    }

    /// Widens the `2 * LANES` numbers that `bytes` begins with.
    #[inline(always)]
    fn load_pair(self, dtype: Dtype, bytes: &[u8]) -> [Self::Vector; 2] {
        self.load_two(dtype, bytes)
    }

    /// The same, in their own order.
    #[inline(always)]
    fn load_two(self, dtype: Dtype, bytes: &[u8]) -> [Self::Vector; 2] {
        [self.load(dtype, bytes), self.load(dtype, &bytes[Self::LANES * dtype.size()..])]
    }

    /// As `load`, with zeros where `bytes` ends early.
    #[inline(always)]
    fn load_padded(self, dtype: Dtype, bytes: &[u8]) -> Self::Vector {
        if bytes.len() >= Self::LANES * dtype.size() {
            return self.load(dtype, bytes);
        }
        let mut padded = [0; WIDEST];
        padded[..bytes.len()].copy_from_slice(bytes);
        self.load(dtype, &padded)
    }

    /// `2^x` for `x <= 0`, within 3e-7 of it. NaN stays NaN. Below `2^-100` it is 0, which keeps
    /// slow subnormal numbers out of the sums.
    #[inline(always)]
    fn exp2(self, x: Self::Vector) -> Self::Vector {
        // Adding this rounds to a whole number, and leaves it in the lowest bits with f32's bias.
        let rounder = self.splat((3 << 22) as f32 + 127.0);
        let whole = self.add(x, rounder);
        let fraction = self.sub(x, self.sub(whole, rounder));
        let mut series = self.splat(EXP2_SERIES[0]);
        for &term in &EXP2_SERIES[1..] {
            series = self.mul_add(series, fraction, self.splat(term));
        }
        let power = self.mul(series, self.to_exponent(whole));
        self.if_less([x, self.splat(-100.0)], self.splat(0.0), power)
    }

    #[inline(always)]
    fn lanes(self, vectors: &[Self::Vector]) -> &[f32] {
        // SAFETY: by the trait's contract, these bytes are that many f32.
        unsafe { slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len() * Self::LANES) }
    }

    #[inline(always)]
    fn lanes_mut(self, vectors: &mut [Self::Vector]) -> &mut [f32] {
        let len = vectors.len() * Self::LANES;
        // SAFETY: as in `lanes`, and any f32 that is written leaves a valid vector.
        unsafe { slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), len) }
    }
}

/// Taylor's series of `2^x`, the highest power first.
const EXP2_SERIES: [f32; 7] = {
    let (mut terms, mut power) = ([1.0; 7], 1);
    while power < 7 {
        terms[6 - power] = terms[7 - power] * LN_2 / power as f32;
        power += 1;
    }
    terms
};

/// Implements methods that are each one expression of intrinsics on registers.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
macro_rules! on_registers {
    ($(fn $name:ident($($argument:tt: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions, and they touch no memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
use on_registers;
