//! The header under which a chunk is stored.
//!
//! A header of version 1, all numbers little-endian:
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 2 | Version |
//! | 2 | 2 | Flags: bit 0 says that there is a parent |
//! | 4 | 4 | The payload's length |
//! | 8 | 8 | Stamp |
//! | 16 | 8 | The payload's checksum |
//! | 24 | 8, 8 | Model, tenant |
//! | 40 | 32, 32 | Namespace, parent |
//! | 104 | 2, 2 | Rank, and how many ranks the chunk has |
//! | 108 | any | Room for later fields, which a reader passes over |
//! | last 8 | 8 | A checksum of the key and all of the above. It stands last in every version |

use kvrack_backend::{Error, ErrorKind, Header, Key, Result};
use kvrack_kernels::checksum;

use crate::{
    chain::{Chain, Shard, offset},
    hash::Owner,
    namespace::Namespace,
};

pub(crate) const VERSION: u16 = 1;
const HAS_PARENT: u16 = 1;

/// When a chunk's store began: nanoseconds on the wall clock, made never to repeat or go back.
pub type Stamp = u64;

/// All that is known of a chunk without its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Meta {
    pub key: Key,
    pub parent: Option<Key>,
    pub namespace: Key,
    pub owner: Owner,
    pub shard: Shard,
    pub stamp: Stamp,
    pub len: usize,
}

impl Meta {
    /// That of the chunk at `index` of `part`.
    pub fn of(part: &Chain, index: usize, stamp: Stamp, len: usize) -> Self {
        let Namespace { root: namespace, owner, .. } = part.namespace;
        let (key, parent) = (part.keys()[index], part.parent(index));
        Self { key, parent, namespace, owner, shard: part.shard(), stamp, len }
    }

    /// That of one rank of the chunk at `index`, with no stamp and no length. The group and the rank
    /// count as in [`Chain::groups`].
    pub fn of_rank(chain: &Chain, index: usize, group: u8, rank: u16) -> Self {
        let first = Self::of(chain, index, 0, 0);
        let Some(of) =
            chain.namespace.groups.get(usize::from(group)).filter(|_| chain.part.is_none())
        else {
            return first;
        };
        let key_at = |index: usize| offset(chain.keys[index], group, rank);
        let parent = index.checked_sub(1).filter(|_| chain.linked && of.window.is_none());
        Self {
            key: key_at(index),
            parent: parent.map(key_at),
            shard: Shard { rank, ranks: of.ranks },
            ..first
        }
    }

    pub(crate) fn encode(&self, payload_sum: u64) -> Result<Header> {
        let mut bytes = Vec::with_capacity(Header::MAX_LEN);
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(self.parent.map_or(0, |_| HAS_PARENT).to_le_bytes());
        bytes.extend((self.len as u32).to_le_bytes());
        for word in [self.stamp, payload_sum, self.owner.model, self.owner.tenant] {
            bytes.extend(word.to_le_bytes());
        }
        bytes.extend(self.namespace.as_bytes());
        bytes.extend(self.parent.as_ref().map_or(&[0; 32], Key::as_bytes));
        bytes.extend([self.shard.rank, self.shard.ranks].map(u16::to_le_bytes).as_flattened());
        bytes.extend(checksum(&[self.key.as_bytes(), &bytes]).to_le_bytes());
        Header::new(&bytes)
    }

    /// Reads the header of a record of `len` bytes, and gives the payload's checksum too.
    pub fn decode(key: Key, header: &Header, len: usize) -> Result<(Self, u64)> {
        let body = (header.as_bytes().split_last_chunk())
            .filter(|(body, sum)| checksum(&[key.as_bytes(), body]).to_le_bytes() == **sum);
        let Some((&version, fields)) = body.and_then(|(body, _)| body.split_first_chunk()) else {
            return Err(damaged(key, "its header fails the checksum"));
        };
        let version = u16::from_le_bytes(version);
        if version > VERSION {
            let message = format!(
                "it holds records of version {version}, and this kvrack reads up to {VERSION}; \
                 upgrade kvrack, or give this tier another place"
            );
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        Self::read_fields(key, fields)
            .filter(|(meta, _)| meta.len == len && len > 0)
            .ok_or_else(|| damaged(key, "it is not as long as it was stored"))
    }

    fn read_fields(key: Key, mut rest: &[u8]) -> Option<(Self, u64)> {
        let flags = u16::from_le_bytes(take(&mut rest)?);
        let len = u32::from_le_bytes(take(&mut rest)?) as usize;
        let mut word = || take(&mut rest).map(u64::from_le_bytes);
        let (stamp, sum, owner) = (word()?, word()?, Owner { model: word()?, tenant: word()? });
        let namespace = Key::new(take(&mut rest)?);
        let parent = Some(Key::new(take(&mut rest)?)).filter(|_| flags & HAS_PARENT != 0);
        let [rank, ranks] = [take(&mut rest)?, take(&mut rest)?].map(u16::from_le_bytes);
        Some((
            Self { key, parent, namespace, owner, shard: Shard { rank, ranks }, stamp, len },
            sum,
        ))
    }
}

/// The payload's checksum as a header gives it, without checking the header.
pub fn stored_checksum(header: &Header) -> Option<u64> {
    let (version, fields) = header.as_bytes().split_first_chunk()?;
    let fields = (u16::from_le_bytes(*version) == VERSION).then_some(fields)?;
    Meta::read_fields(Key::new([0; 32]), fields).map(|(_, sum)| sum)
}

pub(crate) fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    let (field, after) = rest.split_first_chunk()?;
    *rest = after;
    Some(*field)
}

pub(crate) fn damaged(key: Key, why: &str) -> Error {
    Error::new(ErrorKind::Damaged, format!("record {key} is damaged: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Key = Key::new([1; 32]);

    fn meta() -> Meta {
        let (parent, namespace) = (Some(Key::new([2; 32])), Key::new([3; 32]));
        Meta {
            key: KEY,
            parent,
            namespace,
            owner: Owner { model: 4, tenant: 5 },
            shard: Shard { rank: 1, ranks: 2 },
            stamp: 6,
            len: 7,
        }
    }

    /// A header spelt out from the table above.
    fn header(version: u8, later_fields: &[u8]) -> Header {
        let words = [6_u64, 8, 4, 5].map(u64::to_le_bytes).concat();
        let body = [
            &[version, 0, 1, 0, 7, 0, 0, 0],
            &*words,
            &[3; 32],
            &[2; 32],
            &[1, 0, 2, 0],
            later_fields,
        ];
        let sum = checksum(&[KEY.as_bytes(), &body.concat()]).to_le_bytes();
        Header::new(&[&*body.concat(), &sum].concat()).unwrap()
    }

    #[test]
    fn version_1_is_written_as_documented_and_read_past_later_fields() {
        assert_eq!(meta().encode(8).unwrap(), header(1, &[]));
        assert_eq!(Meta::decode(KEY, &header(1, &[9; 20]), 7).unwrap(), (meta(), 8));
    }

    #[test]
    fn a_newer_version_is_not_taken_for_damage() {
        let error = Meta::decode(KEY, &header(2, &[]), 7).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Incompatible);
    }

    #[test]
    fn any_changed_or_missing_byte_and_any_other_key_or_length_is_damage() {
        let good = header(1, &[]);
        let kind = |key, bytes: &[u8], len| {
            Meta::decode(key, &Header::new(bytes).unwrap(), len).unwrap_err().kind()
        };
        for at in 0..good.as_bytes().len() {
            let mut bytes = good.as_bytes().to_vec();
            bytes[at] ^= 0x10;
            assert_eq!(kind(KEY, &bytes, 7), ErrorKind::Damaged);
            assert_eq!(kind(KEY, &good.as_bytes()[..at], 7), ErrorKind::Damaged);
        }
        assert_eq!(kind(Key::new([9; 32]), good.as_bytes(), 7), ErrorKind::Damaged);
        assert_eq!(kind(KEY, good.as_bytes(), 6), ErrorKind::Damaged);
    }
}
