//! The one checksum that kvrack stores.

use crc_fast::{CrcAlgorithm, Digest};

/// A part from this length on is read past the shared cache.
const LONG: usize = 256 << 10;
const STEP: usize = 4096;

/// CRC-64/NVME of `parts`, as if they were one run of bytes.
pub fn checksum(parts: &[&[u8]]) -> u64 {
    let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
    for part in parts {
        if part.len() < LONG {
            digest.update(part);
            continue;
        }
        for (number, step) in part.chunks(STEP).enumerate() {
            part.get((number + 2) * STEP..(number + 3) * STEP)
                .inspect(|ahead| prefetch_once(ahead));
            digest.update(step);
        }
    }
    digest.finalize()
}

/// Says that `bytes` will be read once. A device that next fills the same buffer then need not take
/// its lines back from the cache, and the engine's own data stays there.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn prefetch_once(bytes: &[u8]) {
    use std::arch::x86_64::{_MM_HINT_NTA, _mm_prefetch};

    for line in bytes.chunks(64) {
        // SAFETY: every x86-64 has the instruction, and it is only a hint.
        unsafe { _mm_prefetch::<_MM_HINT_NTA>(line.as_ptr().cast()) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_once(_: &[u8]) {}

#[cfg(test)]
mod tests {
    use super::checksum;

    #[test]
    fn matches_the_published_check_value_however_the_bytes_are_split() {
        assert_eq!(checksum(&[b"123456789"]), 0xae8b_1486_0a79_9888);
        assert_eq!(checksum(&[b"1234", b"", b"56789"]), 0xae8b_1486_0a79_9888);
        let long: Vec<_> = (0..300_001_u32).map(|at| (at % 251) as u8).collect();
        assert_eq!(checksum(&[&long]), checksum(&long.chunks(1000).collect::<Vec<_>>()));
    }
}
