//! The device's checksum is the host's.
#![cfg(test)]
#![allow(unsafe_code)]

use kvrack_cuda::{Device, Summer};

#[test]
fn any_length_at_any_alignment_sums_as_on_the_host() {
    let driver = kvrack_stand_in_cuda::driver();
    let (mut rng, mut bytes) = (fastrand::Rng::with_seed(1), vec![0; (3 << 20) + 32]);
    rng.fill(&mut bytes);
    let memory = driver.upload(0, &bytes);
    let mut summer = Summer::new(&Device::open(0).unwrap()).unwrap();
    let edges = [0, 1, 7, 8, 9, 255, 256, 257, 4096, 256 << 10, (256 << 10) + 1, (3 << 20) + 5];
    let random: Vec<_> = (0..8).map(|_| rng.usize(..1 << 20)).collect();
    for len in edges.into_iter().chain(random) {
        for start in [0, rng.usize(1..16)] {
            // SAFETY: the range is within the allocation.
            let sum = unsafe { summer.sum(memory.range().start + start as u64, len) };
            let expected = kvrack_kernels::checksum(&[&bytes[start..][..len]]);
            assert_eq!(sum, Ok(expected), "{len} bytes from {start}");
        }
    }
}
