//! Chunks, codecs and payloads for the tests, and the way from a chunk to a record and back.

use std::{array, sync::Arc};

use fastrand::Rng;
use kvrack_backend::{BufferMut, ErrorKind, Found, Header, Key, Record, Result};
use kvrack_chunk::{Chunk, Codec, Keyring, Meta, Origin, Owner, Shard};
use kvrack_kernels::checksum;

/// The bytes that are compressed as one.
pub(crate) const BLOCK: usize = 256 << 10;
pub(crate) const OLD_KEY: [u8; 32] = [0xa1; 32];
pub(crate) const NEW_KEY: [u8; 32] = [0xb2; 32];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mode {
    pub(crate) seals: bool,
    pub(crate) compresses: bool,
    pub(crate) is_shared: bool,
}

impl Mode {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..8).map(|it| Self { seals: it & 1 > 0, compresses: it & 2 > 0, is_shared: it & 4 > 0 })
    }

    pub(crate) fn sealing() -> impl Iterator<Item = Self> {
        Self::all().filter(|mode| mode.seals)
    }

    pub(crate) fn codec(self) -> Codec {
        self.with_keys(if self.seals { &[OLD_KEY] } else { &[] })
    }

    pub(crate) fn with_keys(self, keys: &[[u8; 32]]) -> Codec {
        Codec::new(Keyring::new(keys).unwrap(), self.compresses, self.is_shared)
    }
}

/// No two of its fields have the same bytes, so a search for one finds no other.
pub(crate) fn meta(len: usize) -> Meta {
    let key = |first: u8| Key::new(array::from_fn(|at| first + at as u8));
    Meta {
        key: key(0x10),
        parent: Some(key(0x30)),
        namespace: key(0x50),
        owner: Owner { model: 0x7172_7374_7576_7778, tenant: 0x8182_8384_8586_8788 },
        shard: Shard { rank: 1, ranks: 2 },
        origin: Origin { stamp: 0x9192_9394_9596_9798, generation: 3 },
        len,
    }
}

pub(crate) fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Values of `width` bytes. Like a float's, the last byte is one of few, and the others are random.
pub(crate) fn values(width: usize, len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = noise(len, seed);
    bytes.iter_mut().skip(width - 1).step_by(width).for_each(|it| *it = *it & 0x83 | 0x3c);
    bytes
}

/// The buffer that the codec gets is dirty, as one from the pool is.
pub(crate) fn encode(codec: &Codec, meta: &Meta, payload: &[u8]) -> Record {
    let chunk = Chunk::with(meta.clone(), payload.to_vec().into(), None);
    let record = codec.encode(&chunk, dirty).unwrap();
    assert!(chunk.payload.bytes().unwrap() == payload, "encoding has changed the chunk");
    record
}

/// Reads `record` as the chunk of `meta`, the way that the manager does.
pub(crate) fn decode(codec: &Codec, meta: &Meta, record: &Record) -> Result<Arc<Chunk>> {
    let (mut buffer, len) = (dirty(meta.len.max(record.payload.len())), record.payload.len());
    buffer.bytes_mut()?[..len].copy_from_slice(record.payload.bytes()?);
    let found = Found { header: record.header.clone(), buffer, len };
    codec.decode((record.key, meta.key), found, None, None)
}

fn dirty(len: usize) -> BufferMut {
    let mut buffer = BufferMut::zeroed(len);
    buffer.bytes_mut().unwrap().fill(0xee);
    buffer
}

#[track_caller]
pub(crate) fn assert_decodes(codec: &Codec, meta: &Meta, record: &Record, payload: &[u8]) {
    let chunk = decode(codec, meta, record).unwrap();
    assert_eq!(chunk.meta, *meta);
    assert!(chunk.payload.bytes().unwrap() == payload, "the payload differs");
}

#[track_caller]
pub(crate) fn assert_damaged(codec: &Codec, meta: &Meta, record: &Record) {
    let error = decode(codec, meta, record).err();
    assert_eq!(error.map(|it| it.kind()), Some(ErrorKind::Damaged), "{record:?}");
}

/// A header without its checksum.
pub(crate) fn body(record: &Record) -> Vec<u8> {
    record.header.as_bytes().split_last_chunk::<8>().unwrap().0.to_vec()
}

/// A header whose checksum is right for `name`. That takes no key, so any writer can make one.
pub(crate) fn with_checksum(name: Key, body: &[u8]) -> Header {
    Header::new(&[body, &checksum(&[name.as_bytes(), body]).to_le_bytes()].concat()).unwrap()
}
