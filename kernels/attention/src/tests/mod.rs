//! Unit tests, since they run every kernel that this CPU has and not only the best.

mod case;
mod numbers;
mod refusals;
mod results;

use crate::{
    Dtype,
    kernel::{self, Kernel},
    simd::portable::Portable,
};

const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];

/// With 16 portable lanes, the code that AVX-512 shares runs on any CPU.
fn kernels() -> Vec<Box<dyn Kernel>> {
    let portable: [Box<dyn Kernel>; 2] = [Box::new(Portable::<4>), Box::new(Portable::<16>)];
    kernel::detected().chain(portable).collect()
}

#[cfg(target_arch = "aarch64")]
#[test]
fn arm_uses_neon() {
    assert_eq!(crate::instruction_set(), "neon");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_widest_instruction_set_that_the_cpu_has_is_used() {
    let expected = match () {
        () if is_x86_feature_detected!("avx512f") => "avx512",
        () if is_x86_feature_detected!("avx2") => "avx2",
        () => "portable",
    };
    assert_eq!(crate::instruction_set(), expected);
}
