//! The bytes of a page's first block, format version 1. All numbers are little-endian.

use kvrack_backend::{Header, Key, MAX_PAYLOAD};
use kvrack_kernels::checksum;

use crate::blob::{BLOCK, BlobId};

/// Within one sector, so that it is written whole or not at all.
pub(crate) const HEAD_LEN: usize = 256;

/// All that a blob says of one page.
#[derive(Debug, PartialEq)]
pub(crate) struct Head {
    /// Of two pages with one key, the higher number is the later. See [`Head::NO_RECORD`].
    pub(crate) sequence: u64,
    /// The payload's.
    pub(crate) len: usize,
    pub(crate) key: Key,
    pub(crate) header: Header,
}

impl Head {
    /// The sequence number of a page that is being written, or was removed. Such a head tells
    /// what a crash leaves behind from damage.
    pub(crate) const NO_RECORD: u64 = 0;

    const MAGIC: &[u8; 8] = b"KVRACKPG";

    pub(crate) fn without_record(len: usize) -> Self {
        Self { sequence: Self::NO_RECORD, len, key: Key::new([0; 32]), header: Header::default() }
    }

    /// The checksum covers the head's place, so a copy of it within a payload is no head.
    pub(crate) fn encode(&self, blob: BlobId, at: u64) -> Vec<u8> {
        let header = self.header.as_bytes();
        let lens = [self.len as u32, header.len() as u32].map(u32::to_le_bytes).concat();
        let sequence = self.sequence.to_le_bytes();
        let mut fields = [&sequence[..], &lens, self.key.as_bytes(), header].concat();
        fields.resize(HEAD_LEN - 16, 0);
        let place = [blob.store, blob.number.into(), at].map(u64::to_le_bytes).concat();
        [Self::MAGIC, &checksum(&[&place, &fields]).to_le_bytes(), &fields[..]].concat()
    }

    /// `None` for anything but an intact head in its own place.
    pub(crate) fn decode(bytes: &[u8], blob: BlobId, at: u64) -> Option<Self> {
        let (sequence, rest) = bytes.strip_prefix(Self::MAGIC)?.get(8..)?.split_first_chunk()?;
        let (lens, rest) = rest.split_first_chunk::<8>()?;
        let (key, header) = rest.split_first_chunk()?;
        let lens = u64::from_le_bytes(*lens);
        let head = Self {
            sequence: u64::from_le_bytes(*sequence),
            len: Some(lens as u32 as usize).filter(|len| (1..=MAX_PAYLOAD).contains(len))?,
            key: Key::new(*key),
            header: Header::new(header.get(..(lens >> 32) as usize)?).ok()?,
        };
        (head.encode(blob, at) == bytes.get(..HEAD_LEN)?).then_some(head)
    }
}

/// The bytes of a page whose payload has `len`.
pub(crate) fn page_len(len: usize) -> u64 {
    BLOCK + (len as u64).next_multiple_of(BLOCK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_decodes_only_unchanged_and_in_its_own_place() {
        let header = Header::new(&[9; Header::MAX_LEN]).unwrap();
        let head = Head { sequence: 1, len: 2, key: Key::new([3; 32]), header };
        let blob = BlobId { store: 7, number: 1 };
        let bytes = head.encode(blob, BLOCK);
        assert_eq!(Head::decode(&bytes, blob, BLOCK), Some(head));
        assert_eq!(Head::decode(&bytes, blob, 0), None);
        assert_eq!(Head::decode(&bytes, BlobId { number: 2, ..blob }, BLOCK), None);
        assert_eq!(Head::decode(&bytes, BlobId { store: 8, ..blob }, BLOCK), None);
        for bit in 0..HEAD_LEN * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Head::decode(&damaged, blob, BLOCK), None, "bit {bit}");
        }
    }
}
