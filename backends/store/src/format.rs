//! The bytes of a table, format version 1. All numbers are little-endian.

use std::num::NonZeroU32;

use kvrack_backend::{ALIGNMENT, Header, Key, MAX_PAYLOAD};
use kvrack_kernels::checksum;

pub(crate) const VERSION: u32 = 1;
/// The unit of a data file.
pub(crate) const BLOCK: u64 = ALIGNMENT as u64;
pub(crate) const SUPERBLOCK_LEN: usize = 32;
/// The owner's name is in a sector of its own, so that rewriting it cannot tear the superblock.
pub(crate) const OWNER_AT: u64 = 512;
pub(crate) const OWNER_LEN: usize = 256;
/// So is the mark.
pub(crate) const MARK_AT: u64 = 1024;
pub(crate) const MARK_LEN: usize = 24;
pub(crate) const SLOTS_AT: u64 = 4096;
pub(crate) const SLOT_LEN: usize = 256;

const MAGIC: &[u8; 8] = b"KVRACKTB";

pub(crate) type SlotBytes = [u8; SLOT_LEN];
pub(crate) const VACANT: SlotBytes = [0; SLOT_LEN];

/// The start of every table of the store with this id.
pub(crate) fn superblock(store_id: u64) -> Vec<u8> {
    let fields = [MAGIC, &VERSION.to_le_bytes()[..], &[0; 4], &store_id.to_le_bytes()].concat();
    [&fields[..], &checksum(&[&fields]).to_le_bytes()].concat()
}

/// The version that a superblock states. Only the magic and this field are the same in all versions.
pub(crate) fn version_of(superblock: &[u8]) -> Option<u32> {
    superblock.strip_prefix(MAGIC)?.first_chunk().copied().map(u32::from_le_bytes)
}

/// How far a folder's payloads are known to be on the disk.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    /// The last sequence number that a flush covered.
    pub(crate) synced: u64,
    /// The boot whose page cache holds what came later.
    pub(crate) boot: u64,
}

impl Mark {
    pub(crate) const UNKNOWN_BOOT: u64 = 0;
    /// In place of a boot: the page cache may hold what the disk does not.
    pub(crate) const SYNC_FAILED: u64 = 1;

    pub(crate) fn encode(self, store_id: u64) -> Vec<u8> {
        let fields = [self.synced.to_le_bytes(), self.boot.to_le_bytes()].concat();
        [&fields[..], &checksum(&[&store_id.to_le_bytes(), &fields]).to_le_bytes()].concat()
    }

    pub(crate) fn decode(bytes: &[u8], store_id: u64) -> Option<Self> {
        let (&synced, rest) = bytes.split_first_chunk()?;
        let (synced, boot) = (u64::from_le_bytes(synced), u64::from_le_bytes(*rest.first_chunk()?));
        Some(Self { synced, boot }).filter(|mark| mark.encode(store_id) == bytes)
    }
}

/// All that the table says of one record.
#[derive(Debug, PartialEq)]
pub(crate) struct Slot {
    /// Of two slots that contradict each other, the one with the higher number is the later.
    pub(crate) sequence: u64,
    /// The payload's first block in the data file.
    pub(crate) start: u64,
    pub(crate) len: NonZeroU32,
    pub(crate) key: Key,
    pub(crate) header: Header,
}

impl Slot {
    pub(crate) fn encode(&self, store_id: u64) -> SlotBytes {
        let header = self.header.as_bytes();
        let mut bytes = VACANT;
        bytes[8..16].copy_from_slice(&self.sequence.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.start.to_le_bytes());
        bytes[24..28].copy_from_slice(&self.len.get().to_le_bytes());
        bytes[28..32].copy_from_slice(&(header.len() as u32).to_le_bytes());
        bytes[32..64].copy_from_slice(self.key.as_bytes());
        bytes[64..][..header.len()].copy_from_slice(header);
        let sum = slot_checksum(&bytes, store_id);
        bytes[..8].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    /// `None` for a slot that is vacant, torn, damaged or of another store.
    pub(crate) fn decode(bytes: &SlotBytes, store_id: u64) -> Option<Self> {
        let (sum, rest) = bytes.split_first_chunk()?;
        let (sequence, rest) = rest.split_first_chunk()?;
        let (start, rest) = rest.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let (header_len, rest) = rest.split_first_chunk()?;
        let (key, header) = rest.split_first_chunk()?;
        let len = u32::from_le_bytes(*len);
        if u64::from_le_bytes(*sum) != slot_checksum(bytes, store_id) || len as usize > MAX_PAYLOAD
        {
            return None;
        }
        Some(Self {
            sequence: u64::from_le_bytes(*sequence),
            start: u64::from_le_bytes(*start),
            len: NonZeroU32::new(len)?,
            key: Key::new(*key),
            header: Header::new(header.get(..u32::from_le_bytes(*header_len) as usize)?).ok()?,
        })
    }
}

fn slot_checksum(bytes: &SlotBytes, store_id: u64) -> u64 {
    checksum(&[&store_id.to_le_bytes(), &bytes[8..]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_decodes_only_unchanged_and_in_its_own_store() {
        let header = Header::new(&[9; Header::MAX_LEN]).unwrap();
        let key = Key::new([3; 32]);
        let slot = Slot { sequence: 1, start: 2, len: NonZeroU32::MIN, key, header };
        let bytes = slot.encode(7);
        assert_eq!(Slot::decode(&bytes, 7), Some(slot));
        assert_eq!(Slot::decode(&bytes, 8), None);
        assert_eq!(Slot::decode(&VACANT, 7), None);
        for bit in 0..SLOT_LEN * 8 {
            let mut damaged = bytes;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Slot::decode(&damaged, 7), None, "bit {bit}");
        }
    }
}
