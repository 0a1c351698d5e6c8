//! An encrypted record. Its header and its payload are each sealed with AES-256-GCM, under a key
//! that is derived from the record's name and a random salt.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 2, 2 | Version 2, and the flag that says that it is sealed |
//! | 4 | 4 | The id of the key |
//! | 8 | 12 | The salt |
//! | 20 | 16 | The payload's tag. Its associated data are the fields below, unencrypted |
//! | 36 | 132 | The fields, encrypted |
//! | 168 | 16 | Their tag. Its associated data are the first 36 bytes and the stored length |
//! | 184 | 8 | A checksum of the name and all of the above |

use kvrack_backend::{Header, Key, Result};
use ring::{
    aead::{Aad, LessSafeKey, Nonce},
    rand::{SecureRandom, SystemRandom},
};

use crate::{
    chain::Shard,
    hash::Owner,
    header::{Meta, Origin, SEALED, VERSION, take, with_checksum},
    keyring::{KeyId, MasterKey, failed},
};

const SALT_LEN: usize = 12;
const TAG_LEN: usize = 16;
const CLEAR_LEN: usize = 8 + SALT_LEN + TAG_LEN;
const FIELDS_LEN: usize = 132;
/// Each record has its own key, so these two nonces are each used once.
const HEADER_NONCE: [u8; 12] = [0; 12];
const PAYLOAD_NONCE: [u8; 12] = [1; 12];

/// What opens a payload, once its header has been opened.
pub(crate) struct PayloadKey {
    cipher: LessSafeKey,
    tag: [u8; TAG_LEN],
    fields: [u8; FIELDS_LEN],
}

/// Encrypts `payload` in place, and gives the header of the record that has this `name`.
pub(crate) fn seal(key: &MasterKey, name: &Key, meta: &Meta, payload: &mut [u8]) -> Result<Header> {
    let mut salt = [0; SALT_LEN];
    SystemRandom::new().fill(&mut salt).map_err(failed)?;
    let (cipher, mut fields) = (key.for_record(name, &salt)?, write_fields(meta));
    let seal = |nonce, associated: &[u8], bytes: &mut [u8]| {
        let nonce = Nonce::assume_unique_for_key(nonce);
        cipher.seal_in_place_separate_tag(nonce, Aad::from(associated), bytes).map_err(failed)
    };
    let payload_tag = seal(PAYLOAD_NONCE, &fields, payload)?;
    let start = [VERSION, SEALED].map(u16::to_le_bytes);
    let clear = [start.as_flattened(), &key.id, &salt, payload_tag.as_ref()].concat();
    let tag = seal(HEADER_NONCE, &associated(&clear, payload.len()), &mut fields)?;
    with_checksum(name, [&clear, &fields, tag.as_ref()].concat())
}

/// The id of the key that a header, without its checksum, says that it was sealed with.
pub(crate) fn key_id(body: &[u8]) -> Option<KeyId> {
    take(&mut body.get(4..)?)
}

/// Opens the header, without its checksum, of a record of `stored` bytes. `None` is a record that
/// was not sealed under this key and this name, or that has been changed.
pub(crate) fn open_header(
    key: &MasterKey,
    name: &Key,
    body: &[u8],
    stored: usize,
) -> Option<(Meta, PayloadKey)> {
    let (clear, mut rest) = body.split_at_checked(CLEAR_LEN)?;
    let (salt, payload_tag) = clear[8..].split_last_chunk()?;
    let mut fields: [u8; FIELDS_LEN] = take(&mut rest)?;
    let (cipher, tag) = (key.for_record(name, salt).ok()?, rest.try_into().ok()?);
    open(&cipher, HEADER_NONCE, &associated(clear, stored), tag, &mut fields)?;
    Some((read_fields(&fields)?, PayloadKey { cipher, tag: *payload_tag, fields }))
}

impl PayloadKey {
    /// Decrypts in place. `None` is a payload that has been changed.
    pub(crate) fn open(&self, payload: &mut [u8]) -> Option<()> {
        open(&self.cipher, PAYLOAD_NONCE, &self.fields, self.tag, payload)
    }
}

fn open(
    cipher: &LessSafeKey,
    nonce: [u8; 12],
    associated: &[u8],
    tag: [u8; TAG_LEN],
    bytes: &mut [u8],
) -> Option<()> {
    let (nonce, associated) = (Nonce::assume_unique_for_key(nonce), Aad::from(associated));
    cipher.open_in_place_separate_tag(nonce, associated, tag.into(), bytes, 0..).ok().map(drop)
}

fn associated(clear: &[u8], stored: usize) -> Vec<u8> {
    [clear, &(stored as u64).to_le_bytes()].concat()
}

fn write_fields(meta: &Meta) -> Vec<u8> {
    let Meta { key, parent, namespace, owner, shard, origin, len } = meta;
    [
        key.as_bytes(),
        parent.as_ref().map_or(&[0; 32], Key::as_bytes),
        namespace.as_bytes(),
        [owner.model, owner.tenant, origin.stamp].map(u64::to_le_bytes).as_flattened(),
        [origin.generation, *len as u32].map(u32::to_le_bytes).as_flattened(),
        [shard.rank, shard.ranks].map(u16::to_le_bytes).as_flattened(),
    ]
    .concat()
}

fn read_fields(mut rest: &[u8]) -> Option<Meta> {
    let rest = &mut rest;
    let [key, parent, namespace] = [take(rest)?, take(rest)?, take(rest)?].map(Key::new);
    let [model, tenant, stamp] = [take(rest)?, take(rest)?, take(rest)?].map(u64::from_le_bytes);
    let [generation, len] = [take(rest)?, take(rest)?].map(u32::from_le_bytes);
    let [rank, ranks] = [take(rest)?, take(rest)?].map(u16::from_le_bytes);
    Some(Meta {
        key,
        parent: Some(parent).filter(|parent| *parent.as_bytes() != [0; 32]),
        namespace,
        owner: Owner { model, tenant },
        shard: Shard { rank, ranks },
        origin: Origin { stamp, generation },
        len: len as usize,
    })
}
