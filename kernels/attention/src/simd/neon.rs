//! Four lanes, with the NEON of 64-bit Arm.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{Simd, on_registers};
use crate::Dtype;

type Four = float32x4_t;

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

#[target_feature(enable = "neon")]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

// SAFETY: `float32x4_t` is four f32.
unsafe impl Simd for Neon {
    type Vector = Four;
    const NAME: &str = "neon";

    #[inline(always)]
    fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found the feature.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn load(self, dtype: Dtype, bytes: &[u8]) -> Four {
        let from = bytes[..Self::LANES * dtype.size()].as_ptr();
        // SAFETY: `detect` found the feature. Each load is of bytes, and of the length above.
        unsafe {
            match dtype {
                Dtype::F32 => vreinterpretq_f32_u8(vld1q_u8(from)),
                Dtype::Bf16 => {
                    vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from))))
                }
                Dtype::F16 => {
                    // Every NEON has this instruction, also without the `fp16` extension.
                    let wide;
                    asm!(
                        "fcvtl {0:v}.4s, {1:v}.4h",
                        lateout(vreg) wide,
                        in(vreg) vld1_u8(from),
                        options(pure, nomem, nostack)
                    );
                    wide
                }
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: it changes nothing.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack)) }
    }

    on_registers! {
        fn splat(x: f32) -> Four = vdupq_n_f32(x);
        fn add(a: Four, b: Four) -> Four = vaddq_f32(a, b);
        fn sub(a: Four, b: Four) -> Four = vsubq_f32(a, b);
        fn mul(a: Four, b: Four) -> Four = vmulq_f32(a, b);
        fn max(a: Four, b: Four) -> Four = vmaxq_f32(a, b);
        fn mul_add(a: Four, b: Four, c: Four) -> Four = vfmaq_f32(c, a, b);
        fn if_less([a, b]: [Four; 2], yes: Four, no: Four) -> Four =
            vbslq_f32(vcltq_f32(a, b), yes, no);
        fn to_exponent(a: Four) -> Four =
            vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
        fn sums([[a, b, c, d], ..]: &[[Four; 4]; 4]) -> Four =
            vpaddq_f32(vpaddq_f32(*a, *b), vpaddq_f32(*c, *d));
    }
}
