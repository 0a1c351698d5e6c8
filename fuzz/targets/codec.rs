//! Records of version 2, compressed or sealed, and compressed payloads alone.
#![no_main]

use std::sync::LazyLock;

use kvrack_backend::{BufferMut, ErrorKind, Found, Header, Record};
use kvrack_chunk::{Chunk, Codec, Keyring, Meta, Namespace, Origin, compression::decompress};
use kvrack_fuzz::{Edit, edit};
use kvrack_kernels::checksum;

/// The bytes that are compressed as one.
const BLOCK: usize = 256 << 10;

struct Sample {
    codec: Codec,
    meta: Meta,
    payload: Vec<u8>,
    record: Record,
}

/// Each width of a value and a payload of two blocks, in every mode of the codec.
static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let shapes = [(1, 301), (2, 600), (4, 2000), (2, BLOCK + 600)];
    shapes.into_iter().flat_map(|shape| (0..8).map(move |mode| sample(shape, mode))).collect()
});

fn sample((width, len): (usize, usize), mode: u8) -> Sample {
    let [seals, compresses, is_shared] = [1, 2, 4].map(|bit| mode & bit != 0);
    let keys = Keyring::new([[1; 32], [2; 32]].into_iter().filter(|_| seals)).unwrap();
    let codec = Codec::new(keys, compresses, is_shared);
    let mut payload = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut payload);
    payload.iter_mut().skip(width - 1).step_by(width).for_each(|byte| *byte &= 0x83);
    let chain =
        Namespace::builder("model").chunk_tokens(1).build().unwrap().chain(&[1, 2]).unwrap();
    let chunk =
        Chunk::new(&chain, 1, Origin { stamp: 1, generation: 2 }, payload.clone().into(), None);
    let record = codec.encode(&chunk, BufferMut::zeroed).unwrap();
    assert_eq!(record.payload.len() < len, compresses);
    Sample { codec, meta: chunk.meta.clone(), payload, record }
}

/// The new length, if any, and the edits.
type Change = (Option<u16>, Vec<Edit>);

fn changed(bytes: &[u8], (len, edits): &Change, longest: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes.resize(len.map_or(bytes.len(), |len| 1 + usize::from(len) % longest), 0);
    // An edit reaches only 64 KiB, and a long payload's table is at its end.
    let start = bytes.len().saturating_sub(1 << 16);
    edit(&mut bytes[start..], edits);
    bytes
}

fn read(Sample { codec, meta, payload, record }: &Sample, header: &Change, stored: &Change) {
    let (name, fields) = (record.key, record.header.as_bytes().split_last_chunk::<8>().unwrap().0);
    let mut fields = changed(fields, header, Header::MAX_LEN - 8);
    let summed = if codec.seals() { name } else { meta.key };
    fields.extend(checksum(&[summed.as_bytes(), &fields]).to_le_bytes());
    let header = Header::new(&fields).unwrap();
    let stored = changed(record.payload.bytes().unwrap(), stored, meta.len);
    let is_intact = header == record.header && stored == record.payload.bytes().unwrap();

    let (mut buffer, len) = (BufferMut::zeroed(meta.len), stored.len());
    buffer.bytes_mut().unwrap()[..len].copy_from_slice(&stored);
    if let Ok(listed) = codec.describe(name, None, &header, len) {
        assert_eq!(listed.meta.len, len + listed.stored.saved as usize);
    }
    // An edit may change both an unsealed payload and its checksum, so only those must agree.
    let sum = fields.get(16..).and_then(<[u8]>::first_chunk).copied().map(u64::from_le_bytes);
    let lent = Record { key: name, header: header.clone(), payload: stored.into() };
    let lent = codec.lent((name, meta.key), lent, None, false);
    let decoded = codec.decode((name, meta.key), Found { header, buffer, len }, None, None);
    assert!(decoded.is_ok() || !is_intact);
    for outcome in [lent, decoded] {
        match outcome {
            Ok(chunk) if codec.seals() => {
                assert!(is_intact && chunk.meta == *meta);
                assert!(chunk.payload.bytes().unwrap() == payload);
            }
            Ok(chunk) => assert_eq!(Some(checksum(&[chunk.payload.bytes().unwrap()])), sum),
            Err(error) if error.kind() == ErrorKind::Incompatible => assert!(!codec.seals()),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Damaged),
        }
    }
}

/// What comes out must not depend on what the buffer held beyond the stored bytes.
fn expand(stored: &[u8], growth: u16) {
    let [first, second] = [0, 0xff].map(|dirt| {
        let mut buffer = stored.to_vec();
        buffer.resize(stored.len() + usize::from(growth), dirt);
        decompress(&mut buffer, stored.len()).map(|()| buffer)
    });
    assert!(first == second);
}

/// Any bytes come back as they were. Some are made small first, so that a plane compresses.
fn round_trip(Sample { codec, meta, .. }: &Sample, bytes: &[u8], stride: u8) {
    let mut payload = [bytes, &[0]].concat();
    payload.iter_mut().step_by(1 + usize::from(stride % 5)).for_each(|byte| *byte &= 3);
    let chunk = Chunk::with(Meta { len: payload.len(), ..meta.clone() }, payload.into(), None);
    let Record { key, header, payload } = codec.encode(&chunk, BufferMut::zeroed).unwrap();
    let (mut buffer, len) = (BufferMut::zeroed(chunk.meta.len), payload.len());
    buffer.bytes_mut().unwrap()[..len].copy_from_slice(payload.bytes().unwrap());
    let back = codec.decode((key, meta.key), Found { header, buffer, len }, None, None).unwrap();
    assert!(back.payload.bytes().unwrap() == chunk.payload.bytes().unwrap());
}

libfuzzer_sys::fuzz_target!(|input: (u8, u16, Change, Change, &[u8])| {
    let (which, number, header, stored, bytes) = input;
    let sample = &SAMPLES[usize::from(which) % SAMPLES.len()];
    read(sample, &header, &stored);
    expand(bytes, number);
    round_trip(sample, bytes, number as u8);
});
