//! A chunk on its way between tiers, and the header under which it is stored.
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

use std::sync::{Arc, OnceLock};

use kvrack_backend::{Buffer, Error, ErrorKind, Found, Header, Key, Location, Record, Result};
use kvrack_kernels::checksum;

use crate::{
    Chain, Namespace,
    identity::{Owner, chain::Shard},
    service::Staging,
};

pub(crate) const VERSION: u16 = 1;
const HAS_PARENT: u16 = 1;

/// When a chunk's store began: nanoseconds on the wall clock, made never to repeat or go back.
pub(crate) type Stamp = u64;

/// All that is known of a chunk without its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Meta {
    pub(crate) key: Key,
    pub(crate) parent: Option<Key>,
    pub(crate) namespace: Key,
    pub(crate) owner: Owner,
    pub(crate) shard: Shard,
    pub(crate) stamp: Stamp,
    pub(crate) len: usize,
}

pub(crate) struct Chunk {
    pub(crate) meta: Meta,
    pub(crate) payload: Buffer,
    /// Made once, when the first tier outside the pool needs it.
    checksum: OnceLock<Result<u64>>,
    /// Where the payload lies, if that is on a device.
    staging: Option<Arc<dyn Staging>>,
}

impl Chunk {
    /// The chunk at `index` of `chain`.
    pub(crate) fn new(
        chain: &Chain,
        index: usize,
        stamp: Stamp,
        payload: Buffer,
        staging: Option<Arc<dyn Staging>>,
    ) -> Arc<Self> {
        let meta = Meta::of(chain, index, stamp, payload.len());
        Arc::new(Self { meta, payload, checksum: OnceLock::new(), staging })
    }

    /// A chunk whose payload is in the pool.
    pub(crate) fn pooled(meta: Meta, payload: Buffer) -> Arc<Self> {
        Arc::new(Self { meta, payload, checksum: OnceLock::new(), staging: None })
    }

    /// A chunk that only changes its place in the pool, for which its key is all that is needed.
    pub(crate) fn moved(key: Key, payload: Buffer) -> Arc<Self> {
        let (owner, len) = (Owner { model: 0, tenant: 0 }, payload.len());
        let meta =
            Meta { key, parent: None, namespace: key, owner, shard: Shard::ONLY, stamp: 0, len };
        Self::pooled(meta, payload)
    }

    /// What a backend gave for `key`, if every byte of it is as it was stored. A `stamp`
    /// takes the place of the record's own.
    pub(crate) fn check(
        key: Key,
        found: Found,
        stamp: Option<Stamp>,
        staging: Option<Arc<dyn Staging>>,
    ) -> Result<Arc<Self>> {
        let (mut meta, sum) = Meta::decode(key, &found.header, found.len)?;
        meta.stamp = stamp.unwrap_or(meta.stamp);
        let chunk = Self { meta, payload: found.buffer.seal(), checksum: Ok(sum).into(), staging };
        if chunk.payload.len() != chunk.meta.len || chunk.sum()? != sum {
            return Err(damaged(key, "its payload fails the checksum"));
        }
        Ok(Arc::new(chunk))
    }

    /// What a backend lent for `key`. Its payload is not read if it `was_checked` before.
    pub(crate) fn lent(
        key: Key,
        Record { header, payload, .. }: Record,
        stamp: Option<Stamp>,
        was_checked: bool,
    ) -> Result<Arc<Self>> {
        let (mut meta, sum) = Meta::decode(key, &header, payload.len())?;
        meta.stamp = stamp.unwrap_or(meta.stamp);
        let bytes = payload.bytes()?;
        if !was_checked && checksum(&[bytes]) != sum {
            return Err(damaged(key, "its payload fails the checksum"));
        }
        Ok(Arc::new(Self { meta, payload, checksum: Ok(sum).into(), staging: None }))
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.payload.location() != Location::Host
    }

    fn sum(&self) -> Result<u64> {
        match self.staging.as_ref().filter(|_| self.is_on_device()) {
            Some(staging) => staging.checksum(&self.payload),
            None => Ok(checksum(&[self.payload.bytes()?])),
        }
    }

    /// The record for a tier outside the pool.
    pub(crate) fn record(&self) -> Result<Record> {
        let header = self.meta.encode(self.checksum.get_or_init(|| self.sum()).clone()?)?;
        Ok(Record { key: self.meta.key, header, payload: self.payload.clone() })
    }

    /// The record for a tier that keeps the buffer itself, where nothing is ever read back.
    pub(crate) fn bare_record(&self) -> Record {
        Record { key: self.meta.key, header: Header::default(), payload: self.payload.clone() }
    }
}

impl Meta {
    pub(crate) fn of(part: &Chain, index: usize, stamp: Stamp, len: usize) -> Self {
        let Namespace { root: namespace, owner, .. } = part.namespace;
        let (key, parent) = (part.keys()[index], part.parent(index));
        Self { key, parent, namespace, owner, shard: part.shard(), stamp, len }
    }

    fn encode(&self, payload_sum: u64) -> Result<Header> {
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
    pub(crate) fn decode(key: Key, header: &Header, len: usize) -> Result<(Self, u64)> {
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
pub(crate) fn stored_checksum(header: &Header) -> Option<u64> {
    let (version, fields) = header.as_bytes().split_first_chunk()?;
    let fields = (u16::from_le_bytes(*version) == VERSION).then_some(fields)?;
    Meta::read_fields(Key::new([0; 32]), fields).map(|(_, sum)| sum)
}

pub(crate) fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    let (field, after) = rest.split_first_chunk()?;
    *rest = after;
    Some(*field)
}

fn damaged(key: Key, why: &str) -> Error {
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
