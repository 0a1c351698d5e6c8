//! Arrays for vectors, on any CPU. The compiler vectorises what it can.

use std::array::from_fn;

use super::Simd;
use crate::Dtype;

#[derive(Clone, Copy)]
pub(crate) struct Portable<const N: usize>;

// SAFETY: the vector is an array of f32.
unsafe impl<const N: usize> Simd for Portable<N> {
    type Vector = [f32; N];
    const NAME: &str = "portable";

    #[inline(never)]
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    fn splat(self, x: f32) -> [f32; N] {
        [x; N]
    }

    #[inline]
    fn load(self, dtype: Dtype, bytes: &[u8]) -> [f32; N] {
        let bytes = &bytes[..N * dtype.size()];
        from_fn(|i| dtype.decode(&bytes[i * dtype.size()..]))
    }

    #[inline]
    fn add(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] + b[i])
    }

    #[inline]
    fn sub(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] - b[i])
    }

    #[inline]
    fn mul(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] * b[i])
    }

    #[inline]
    fn max(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        self.if_less([a, b], b, a)
    }

    // Not `f32::mul_add`, which is a slow call on a CPU without the instruction.
    #[inline]
    fn mul_add(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] * b[i] + c[i])
    }

    #[inline]
    fn if_less(self, [a, b]: [[f32; N]; 2], yes: [f32; N], no: [f32; N]) -> [f32; N] {
        from_fn(|i| if a[i] < b[i] { yes[i] } else { no[i] })
    }

    #[inline]
    fn to_exponent(self, a: [f32; N]) -> [f32; N] {
        a.map(|x| f32::from_bits(x.to_bits() << 23))
    }

    #[inline]
    fn sums(self, vectors: &[[[f32; N]; 4]; 4]) -> [f32; N] {
        std::array::from_fn(|at| vectors.as_flattened()[at].iter().sum())
    }
}
