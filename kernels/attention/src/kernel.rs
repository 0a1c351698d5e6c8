//! The choice of an instruction set, and of prefill or decode.

use crate::{
    call::Call,
    decode, prefill,
    simd::{self, Simd, portable::Portable},
};

/// Both paths, compiled for one instruction set.
pub(crate) trait Kernel {
    fn name(&self) -> &'static str;
    fn attend(&self, call: &Call, out: &mut [f32]);
}

impl<S: Simd> Kernel for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn attend(&self, call: &Call, out: &mut [f32]) {
        if call.tables.is_empty() {
            return;
        }
        // A panel that is half empty is no faster than decoding each token, which has more tasks.
        let tokens = call.shape.sequence;
        if tokens > 1 && 2 * tokens * call.group() > prefill::rows::<S>() {
            prefill::run(*self, call, out);
        } else {
            decode::run(*self, call, out);
        }
    }
}

/// Those with vector instructions that this CPU has, the fastest first.
pub(crate) fn detected() -> impl Iterator<Item = Box<dyn Kernel>> {
    let kernels: [Option<Box<dyn Kernel>>; _] = [
        #[cfg(target_arch = "x86_64")]
        simd::avx512::Avx512::detect().map(|simd| Box::new(simd) as _),
        #[cfg(target_arch = "x86_64")]
        simd::avx2::Avx2::detect().map(|simd| Box::new(simd) as _),
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        simd::neon::Neon::detect().map(|simd| Box::new(simd) as _),
    ];
    kernels.into_iter().flatten()
}

pub(crate) fn best() -> Box<dyn Kernel> {
    detected().next().unwrap_or_else(|| Box::new(Portable::<4>))
}
