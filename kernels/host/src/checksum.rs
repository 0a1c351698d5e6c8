//! The one checksum that kvrack stores.

use crc_fast::{CrcAlgorithm, Digest};

/// CRC-64/NVME of `parts`, as if they were one run of bytes.
pub fn checksum(parts: &[&[u8]]) -> u64 {
    let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
    for part in parts {
        digest.update(part);
    }
    digest.finalize()
}

#[cfg(test)]
mod tests {
    use super::checksum;

    #[test]
    fn matches_the_published_check_value_however_the_bytes_are_split() {
        assert_eq!(checksum(&[b"123456789"]), 0xae8b_1486_0a79_9888);
        assert_eq!(checksum(&[b"1234", b"", b"56789"]), 0xae8b_1486_0a79_9888);
    }
}
