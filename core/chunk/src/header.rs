//! The header under which a chunk is stored.
//!
//! A header that is not [sealed](crate::seal), with all numbers little-endian:
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 2 | Version |
//! | 2 | 2 | Flags: bit 0 says that there is a parent. In version 2, bit 1 says that it is sealed |
//! | 4 | 4 | The payload's length before compression |
//! | 8 | 8 | Stamp |
//! | 16 | 8 | The payload's checksum before compression |
//! | 24 | 8, 8 | Model, tenant |
//! | 40 | 32, 32 | Namespace, parent |
//! | 104 | 2, 2 | Rank, and how many ranks the chunk has |
//! | 108 | 4 | Generation. Version 1 leaves out a 0 |
//! | 112 | 4 | Only in version 2: the stored length, which is less if the payload is compressed |
//! | then | any | Room for later fields, which a reader passes over |
//! | last 8 | 8 | A checksum of the key and all of the above. It stands last in every version |

use kvrack_backend::{Error, ErrorKind, Header, Key, MAX_PAYLOAD, Result};
use kvrack_kernels::checksum;

use crate::{
    chain::{Chain, Shard, offset},
    hash::Owner,
    namespace::Namespace,
};

pub(crate) const VERSION: u16 = 2;
const HAS_PARENT: u16 = 1;
pub(crate) const SEALED: u16 = 2;

/// When a chunk's store began: nanoseconds on the wall clock, made never to repeat or go back.
pub type Stamp = u64;

/// Counts the clears of the hosts that share a store. It orders them with no clock.
pub type Generation = u32;

/// When a chunk was stored, which decides whether a clear has taken it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// It orders the chunk among this host's clears.
    pub stamp: Stamp,
    /// The latest that its host knew of. Every copy keeps it.
    pub generation: Generation,
}

/// All that is known of a chunk without its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Meta {
    pub key: Key,
    pub parent: Option<Key>,
    pub namespace: Key,
    pub owner: Owner,
    pub shard: Shard,
    pub origin: Origin,
    pub len: usize,
}

impl Meta {
    /// That of the chunk at `index` of `part`.
    pub fn of(part: &Chain, index: usize, origin: Origin, len: usize) -> Self {
        let Namespace { root: namespace, owner, .. } = part.namespace;
        let (key, parent) = (part.keys()[index], part.parent(index));
        Self { key, parent, namespace, owner, shard: part.shard(), origin, len }
    }

    /// That of one rank of the chunk at `index`, with no origin and no length. The group and the rank
    /// count as in [`Chain::groups`].
    pub fn of_rank(chain: &Chain, index: usize, group: u8, rank: u16) -> Self {
        let first = Self::of(chain, index, Origin::default(), 0);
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

    /// In version 1.
    pub(crate) fn encode(&self, payload_sum: u64) -> Result<Header> {
        let mut bytes = self.common_fields(1, payload_sum);
        if self.origin.generation > 0 {
            bytes.extend(self.origin.generation.to_le_bytes());
        }
        with_checksum(&self.key, bytes)
    }

    pub(crate) fn encode_version_2(&self, payload_sum: u64, stored: usize) -> Result<Header> {
        let mut bytes = self.common_fields(VERSION, payload_sum);
        bytes.extend([self.origin.generation, stored as u32].map(u32::to_le_bytes).as_flattened());
        with_checksum(&self.key, bytes)
    }

    fn common_fields(&self, version: u16, payload_sum: u64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Header::MAX_LEN);
        bytes.extend(version.to_le_bytes());
        bytes.extend(self.parent.map_or(0, |_| HAS_PARENT).to_le_bytes());
        bytes.extend((self.len as u32).to_le_bytes());
        for word in [self.origin.stamp, payload_sum, self.owner.model, self.owner.tenant] {
            bytes.extend(word.to_le_bytes());
        }
        bytes.extend(self.namespace.as_bytes());
        bytes.extend(self.parent.as_ref().map_or(&[0; 32], Key::as_bytes));
        bytes.extend([self.shard.rank, self.shard.ranks].map(u16::to_le_bytes).as_flattened());
        bytes
    }

    /// Reads the header of a record of `len` bytes, and gives the payload's checksum too. One that
    /// is sealed or of a newer version is [`Incompatible`](ErrorKind::Incompatible).
    pub fn decode(key: Key, header: &Header, len: usize) -> Result<(Self, u64)> {
        let body = checked(key, header)?;
        let version = version_of(header);
        if version > VERSION {
            let message = format!(
                "it holds records of version {version}, and this kvrack reads up to {VERSION}; \
                 upgrade kvrack, or give this tier another place"
            );
            return Err(Error::new(ErrorKind::Incompatible, message));
        } else if is_sealed(header) {
            return Err(Error::new(ErrorKind::Incompatible, format!("record {key} is encrypted")));
        }
        let fits = |meta: &Self| (1..=meta.len).contains(&len) && meta.len <= MAX_PAYLOAD;
        match Self::read_fields(key, body) {
            Some((meta, sum, stored)) if stored == len && fits(&meta) => Ok((meta, sum)),
            _ => Err(damaged(key, "it is not as long as it was stored")),
        }
    }

    /// With the payload's checksum and its stored length.
    fn read_fields(key: Key, mut rest: &[u8]) -> Option<(Self, u64, usize)> {
        let [version, flags] = [take(&mut rest)?, take(&mut rest)?].map(u16::from_le_bytes);
        let len = u32::from_le_bytes(take(&mut rest)?) as usize;
        let mut word = || take(&mut rest).map(u64::from_le_bytes);
        let (stamp, sum, owner) = (word()?, word()?, Owner { model: word()?, tenant: word()? });
        let namespace = Key::new(take(&mut rest)?);
        let parent = Some(Key::new(take(&mut rest)?)).filter(|_| flags & HAS_PARENT != 0);
        let [rank, ranks] = [take(&mut rest)?, take(&mut rest)?].map(u16::from_le_bytes);
        let origin = Origin { stamp, generation: take(&mut rest).map_or(0, u32::from_le_bytes) };
        let stored =
            if version == VERSION { u32::from_le_bytes(take(&mut rest)?) as usize } else { len };
        let shard = Shard { rank, ranks };
        Some((Self { key, parent, namespace, owner, shard, origin, len }, sum, stored))
    }
}

/// The payload's checksum as a header gives it, without checking the header. A sealed one has none.
pub fn stored_checksum(header: &Header) -> Option<u64> {
    let is_known = (1..=VERSION).contains(&version_of(header)) && !is_sealed(header);
    let fields = is_known.then(|| Meta::read_fields(Key::new([0; 32]), header.as_bytes()))?;
    fields.map(|(_, sum, _)| sum)
}

/// Whether a header says that its payload may be compressed or encrypted.
pub fn is_encoded(header: &Header) -> bool {
    version_of(header) == VERSION
}

pub(crate) fn is_sealed(header: &Header) -> bool {
    is_encoded(header) && header.as_bytes().get(2).is_some_and(|flags| flags & SEALED as u8 != 0)
}

fn version_of(header: &Header) -> u16 {
    take(&mut header.as_bytes()).map_or(0, u16::from_le_bytes)
}

pub(crate) fn with_checksum(key: &Key, mut body: Vec<u8>) -> Result<Header> {
    body.extend(checksum(&[key.as_bytes(), &body]).to_le_bytes());
    Header::new(&body)
}

/// A header without its checksum, if that is right.
pub(crate) fn checked(key: Key, header: &Header) -> Result<&[u8]> {
    match header.as_bytes().split_last_chunk() {
        Some((body, sum)) if checksum(&[key.as_bytes(), body]).to_le_bytes() == *sum => Ok(body),
        _ => Err(damaged(key, "its header fails the checksum")),
    }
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
            origin: Origin { stamp: 6, generation: 0 },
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
        assert_eq!(Meta::decode(KEY, &header(1, &[]), 7).unwrap(), (meta(), 8));
        let later = Meta { origin: Origin { stamp: 6, generation: 9 }, ..meta() };
        assert_eq!(later.encode(8).unwrap(), header(1, &[9, 0, 0, 0]));
        assert_eq!(Meta::decode(KEY, &header(1, &[9, 0, 0, 0, 1, 2]), 7).unwrap(), (later, 8));
    }

    #[test]
    fn version_2_is_written_as_documented_and_never_states_a_payload_that_has_grown() {
        let stored = |len| header(2, &[0, 0, 0, 0, len, 0, 0, 0]);
        assert_eq!(meta().encode_version_2(8, 5).unwrap(), stored(5));
        assert_eq!(Meta::decode(KEY, &stored(5), 5).unwrap(), (meta(), 8));
        assert!(Meta::decode(KEY, &stored(5), 7).is_err());
        assert!(Meta::decode(KEY, &stored(8), 8).is_err());
    }

    #[test]
    fn a_newer_version_is_not_taken_for_damage() {
        let error = Meta::decode(KEY, &header(3, &[]), 7).unwrap_err();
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
