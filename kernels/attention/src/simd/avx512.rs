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

    /// In each quarter, lane `i` is the sum of that quarter of the `i`th vector.
    #[inline(always)]
    fn sum_quarters(self, &[a, b, c, d]: &[__m512; 4]) -> __m512 {
        // SAFETY: `detect` found the feature.
        unsafe {
            let ab = self.add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = self.add(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            self.add(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd))
        }
    }

    /// Adds each two neighbouring quarters of `a`, and then of `b`.
    #[inline(always)]
    fn add_neighbours(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `detect` found the feature.
        unsafe { self.add(_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b)) }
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
    fn splits_pairs(dtype: Dtype) -> bool {
        dtype == Dtype::Bf16
    }

    /// Two bf16 in a lane take a shift and a mask, and none has to change its lane.
    #[inline(always)]
    fn load_pair(self, dtype: Dtype, bytes: &[u8]) -> [__m512; 2] {
        if dtype != Dtype::Bf16 {
            return self.load_two(dtype, bytes);
        }
        let from = bytes[..size_of::<__m512>()].as_ptr();
        // SAFETY: `detect` found the features. The load is unaligned, and of the length above.
        unsafe {
            let both = _mm512_loadu_si512(from.cast());
            let odd = _mm512_and_si512(both, _mm512_set1_epi32(!0xffff));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(both)), _mm512_castsi512_ps(odd)]
        }
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: &[[__m512; 4]; 4]) -> __m512 {
        let first = self.add_neighbours(self.sum_quarters(a), self.sum_quarters(b));
        self.add_neighbours(first, self.add_neighbours(self.sum_quarters(c), self.sum_quarters(d)))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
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
