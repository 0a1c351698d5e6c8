//! A fast hash of many gigabytes, which a GPU computes alike with a multiplication and a sum.

/// For each row of `bytes`, the sum modulo 2^64 of each little-endian 32-bit word times its key.
///
/// A row has one word for each key. The last row counts as padded with zeros. With random odd keys,
/// a change to one word always changes the sum, and any other change to a row keeps it with a
/// chance of at most 2^-32. That does not hold against someone who knows the keys.
pub fn row_sums(bytes: &[u8], keys: &[u64]) -> Vec<u64> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[allow(unsafe_code)]
        // SAFETY: the CPU has AVX2.
        return unsafe { with_avx2(bytes, keys) };
    }
    portable(bytes, keys)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(bytes: &[u8], keys: &[u64]) -> Vec<u64> {
    portable(bytes, keys)
}

#[inline(always)]
fn portable(bytes: &[u8], keys: &[u64]) -> Vec<u64> {
    let mut sums = Vec::new();
    for row in bytes.chunks(4 * keys.len().max(1)) {
        let (words, rest) = row.as_chunks::<4>();
        let mut last = [0; 4];
        last[..rest.len()].copy_from_slice(rest);
        let mut sum = keys.get(words.len()).map_or(0, |key| product(last, *key));
        for (word, key) in words.iter().zip(keys) {
            sum = sum.wrapping_add(product(*word, *key));
        }
        sums.push(sum);
    }
    sums
}

#[inline(always)]
fn product(word: [u8; 4], key: u64) -> u64 {
    u64::from(u32::from_le_bytes(word)).wrapping_mul(key)
}

#[cfg(test)]
mod tests {
    use super::row_sums;

    #[test]
    fn each_row_is_summed_by_itself_and_the_last_is_padded() {
        let bytes = [1, 0, 0, 0, 0, 0, 0, 128, 2, 0, 0, 0, 0, 1];
        let sums = [3_u64.wrapping_sub(1 << 31), 6_u64.wrapping_sub(256)];
        assert_eq!(row_sums(&bytes, &[3, u64::MAX]), sums);
    }

    #[test]
    fn every_bit_counts() {
        let mut rng = fastrand::Rng::with_seed(1);
        let keys: Vec<_> = (0..37).map(|_| rng.u64(..) | 1).collect();
        let mut bytes: Vec<_> = (0..401).map(|_| rng.u8(..)).collect();
        let before = row_sums(&bytes, &keys);
        for bit in 0..8 * bytes.len() {
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(row_sums(&bytes, &keys), before, "bit {bit}");
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
    }
}
