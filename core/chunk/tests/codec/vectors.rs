//! Known answers, which keep the stored format from drifting. A change that fails one of these
//! loses every record that users have stored.
//!
//! They were computed apart from this crate, with Python's `hmac` and `cryptography`.

use kvrack_backend::{Header, Key, Record};
use kvrack_chunk::{Meta, compression::decompress};

use crate::rig::{Mode, assert_decodes, encode, meta};

const PAYLOAD: &[u8] = b"keys and values";
const VERSION_1: &str = "\
    010001000f00000098979695949392913802a4fd7e9d1b6878777675747372718887868584838281\
    505152535455565758595a5b5c5d5e5f606162636465666768696a6b6c6d6e6f3031323334353637\
    38393a3b3c3d3e3f404142434445464748494a4b4c4d4e4f01000200463394aee4ce04c0";
const VERSION_2: &str = "\
    020001000f00000098979695949392913802a4fd7e9d1b6878777675747372718887868584838281\
    505152535455565758595a5b5c5d5e5f606162636465666768696a6b6c6d6e6f3031323334353637\
    38393a3b3c3d3e3f404142434445464748494a4b4c4d4e4f01000200000000000f0000003ed55305\
    68587787";
const SEALED_NAME: &str = "059dc09df5ddcd120d8d0616551da776acacf205fc7bdc34b8269c01645d02fd";
/// Its salt is the bytes 0 to 11.
const SEALED_HEADER: &str = "\
    02000200bb7aac45000102030405060708090a0bdcaa19b2748351b44107326eeb138790e487d255\
    60a1f4fc733797f920e90b24d297d946ae0970e872215d463e4bb43eabe4aac532bc97e880637460\
    8ade19a8c9d1ea772e2f75cb4cc7e1e5188d1d00babb6a011c21e915bb7ae62ac2fb5523e6991a5a\
    17fcd2747918db37c7c2d877b8ce2e29acf8d4697b4f9c0ad8e20472d5437163afc359c88566f628\
    6eca9426124163feba2ce1ca18e385d83c8fe07cbfb8ec7d16c3f2e5b6b58e3e";
const SEALED_PAYLOAD: &str = "3bf3661bf19b0fe0c723a0f1d463b0";

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn names_are_as_they_were() {
    let Meta { key, owner, .. } = meta(1);
    for mode in Mode::all() {
        let expected = match (mode.is_shared, mode.seals, mode.compresses) {
            (false, false, _) => key.to_string(),
            (false, true, _) => SEALED_NAME.into(),
            (true, false, false) => format!("757677788586878801{}", &key.to_string()[18..]),
            (true, false, true) => format!("757677788586878802{}", &key.to_string()[18..]),
            (true, true, _) => format!("72d86738446d6ee802{}", &SEALED_NAME[18..]),
        };
        assert_eq!(mode.codec().name(0, key, owner).to_string(), expected, "{mode:?}");
    }
}

#[test]
fn a_plain_codec_writes_version_1_and_one_that_compresses_writes_version_2() {
    let mut meta = meta(PAYLOAD.len());
    meta.origin.generation = 0;
    for mode in Mode::all().filter(|mode| !mode.seals) {
        let record = encode(&mode.codec(), &meta, PAYLOAD);
        let expected = if mode.compresses { VERSION_2 } else { VERSION_1 };
        assert_eq!(record.header.as_bytes(), bytes(expected));
        assert_eq!(record.payload.bytes().unwrap(), PAYLOAD);
    }
}

#[test]
fn a_sealed_record_opens() {
    let record = Record {
        key: Key::from_hex(SEALED_NAME).unwrap(),
        header: Header::new(&bytes(SEALED_HEADER)).unwrap(),
        payload: bytes(SEALED_PAYLOAD).into(),
    };
    for mode in Mode::sealing().filter(|mode| !mode.is_shared) {
        assert_decodes(&mode.codec(), &meta(PAYLOAD.len()), &record, PAYLOAD);
    }
}

/// What zstd writes may change with its version, so only the reading is fixed.
#[test]
fn a_compressed_payload_is_read_as_documented() {
    // A zstd frame that repeats one byte 100 times.
    let frame = |byte| [0x28, 0xb5, 0x2f, 0xfd, 0x20, 100, 0x23, 0x03, 0, byte];
    let counting: Vec<u8> = (0..100).collect();
    for (planes, width, lens) in [
        (frame(0x3f).to_vec(), 1, [10_u32, 0, 0, 0]),
        ([&counting[..], &frame(0x3f)].concat(), 2, [100, 10, 0, 0]),
        ([&frame(1)[..], &frame(2), &counting, &frame(0x3f)].concat(), 4, [10, 10, 100, 10]),
    ] {
        let (padding, lens) = ([0; 3], lens.map(u32::to_le_bytes));
        let mut buffer = [&planes[..], &padding, &[width as u8], lens.as_flattened()].concat();
        let stored = buffer.len();
        buffer.resize(100 * width, 0xee);
        assert_eq!(decompress(&mut buffer, stored), Some(()));
        let expected =
            counting.iter().flat_map(|low| [1, 2, *low, 0x3f].into_iter().skip(4 - width));
        assert_eq!(buffer, expected.collect::<Vec<_>>());
    }
}
