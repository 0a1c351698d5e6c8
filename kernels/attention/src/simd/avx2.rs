//! Eight lanes, with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use super::{Simd, on_registers};
use crate::Dtype;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

// SAFETY: `__m256` is eight f32.
unsafe impl Simd for Avx2 {
    type Vector = __m256;
    const NAME: &str = "avx2";

    #[inline(always)]
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn load(self, dtype: Dtype, bytes: &[u8]) -> __m256 {
        let from = bytes[..Self::LANES * dtype.size()].as_ptr();
        // SAFETY: `detect` found the features. Each load is unaligned, and of the length above.
        unsafe {
            match dtype {
                Dtype::F32 => _mm256_loadu_ps(from.cast()),
                Dtype::Bf16 => {
                    let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
                }
                Dtype::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
            }
        }
    }

    #[inline(always)]
    fn splits_pairs(dtype: Dtype) -> bool {
        dtype == Dtype::Bf16
    }

    /// Two bf16 in a lane take a shift and a mask, and none has to change its lane.
    #[inline(always)]
    fn load_pair(self, dtype: Dtype, bytes: &[u8]) -> [__m256; 2] {
        if dtype != Dtype::Bf16 {
            return self.load_two(dtype, bytes);
        }
        let from = bytes[..size_of::<__m256>()].as_ptr();
        // SAFETY: `detect` found the features. The load is unaligned, and of the length above.
        unsafe {
            let both = _mm256_loadu_si256(from.cast());
            let odd = _mm256_and_si256(both, _mm256_set1_epi32(!0xffff));
            [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(both)), _mm256_castsi256_ps(odd)]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every x86-64 has it, and it changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    on_registers! {
        fn splat(x: f32) -> __m256 = _mm256_set1_ps(x);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn if_less([a, b]: [__m256; 2], yes: __m256, no: __m256) -> __m256 =
            _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        fn to_exponent(a: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
        fn sums([[a, b, c, d], [e, f, g, h], ..]: &[[__m256; 4]; 4]) -> __m256 = {
            let first = _mm256_hadd_ps(_mm256_hadd_ps(*a, *b), _mm256_hadd_ps(*c, *d));
            let second = _mm256_hadd_ps(_mm256_hadd_ps(*e, *f), _mm256_hadd_ps(*g, *h));
            let crossed = _mm256_permute2f128_ps::<0x21>(first, second);
            _mm256_add_ps(_mm256_blend_ps::<0xf0>(first, second), crossed)
        };
    }
}
