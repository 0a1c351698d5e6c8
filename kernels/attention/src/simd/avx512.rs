//! Sixteen lanes, with AVX-512F.

use std::arch::x86_64::*;

use super::{Simd, avx2::Avx2, on_registers};
use crate::Dtype;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512f")).map(Self)
    }

    /// The sum of the two halves.
    #[inline(always)]
    fn fold(self, a: __m512) -> __m256 {
        // SAFETY: `detect` found the feature.
        unsafe {
            let high = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(a)));
            self.0.add(_mm512_castps512_ps256(a), high)
        }
    }
}

#[target_feature(enable = "avx512f,avx2,fma,f16c")]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

// SAFETY: `__m512` is sixteen f32.
unsafe impl Simd for Avx512 {
    type Vector = __m512;
    const NAME: &str = "avx512";

    #[inline(always)]
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn load(self, dtype: Dtype, bytes: &[u8]) -> __m512 {
        let from = bytes[..Self::LANES * dtype.size()].as_ptr();
        // SAFETY: `detect` found the feature. Each load is unaligned, and of the length above.
        unsafe {
            match dtype {
                Dtype::F32 => _mm512_loadu_ps(from.cast()),
                Dtype::Bf16 => {
                    let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
                }
                Dtype::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
            }
        }
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        self.0.sums([self.fold(a), self.fold(b), self.fold(c), self.fold(d)])
    }

    #[inline(always)]
    fn prefetch(self, byte: &u8) {
        self.0.prefetch(byte);
    }

    on_registers! {
        fn splat(x: f32) -> __m512 = _mm512_set1_ps(x);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn if_less([a, b]: [__m512; 2], yes: __m512, no: __m512) -> __m512 =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), no, yes);
        fn to_exponent(a: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
    }
}
