//! Records in every mode: what comes back, and what is refused.

use fastrand::Rng;
use kvrack_backend::{BufferMut, ErrorKind, Found, Header, Key, Record};
use kvrack_chunk::{
    MARKS_KEY, Meta, Stored, Target, Unreadable, is_encoded, shared_key, stored_checksum,
};
use kvrack_kernels::checksum;

use crate::rig::{
    BLOCK, Mode, assert_damaged, assert_decodes, body, decode, encode, meta, noise, values,
    with_checksum,
};

#[test]
fn every_mode_gives_back_every_payload_and_says_what_it_has_saved() {
    for mode in Mode::all() {
        let codec = mode.codec();
        for (width, len) in [(1, 1), (2, 63), (1, 4097), (2, 4096), (4, 8192), (2, 3 * BLOCK + 7)] {
            let (meta, payload) = (meta(len), values(width, len, 1));
            let record = encode(&codec, &meta, &payload);
            assert_eq!(record.key, codec.name(0, meta.key, meta.owner));
            assert_decodes(&codec, &meta, &record, &payload);

            let stored = record.payload.len();
            assert_eq!(stored < len, mode.compresses && len >= 4096, "{mode:?}, {len} bytes");
            // A scan of an owned tier has only the name.
            let key = mode.is_shared.then_some(meta.key);
            let described = codec.describe(record.key, key, &record.header, stored).unwrap();
            assert_eq!(described.meta, meta);
            assert_eq!(described.stored, Stored { saved: (len - stored) as u32, name: 0 });
            assert_eq!(is_encoded(&record.header), mode.seals || mode.compresses);
            assert_eq!(
                stored_checksum(&record.header),
                (!mode.seals).then(|| checksum(&[&payload]))
            );
        }
    }
}

#[test]
fn a_first_chunk_comes_back_without_a_parent_and_with_the_stamp_that_is_given() {
    for codec in Mode::all().map(Mode::codec) {
        let mut meta = Meta { parent: None, ..meta(1) };
        let Record { key, header, payload } = encode(&codec, &meta, &[5]);
        let mut buffer = BufferMut::zeroed(1);
        buffer.bytes_mut().unwrap().copy_from_slice(payload.bytes().unwrap());
        let chunk = codec.decode((key, meta.key), Found { header, buffer, len: 1 }, Some(9), None);
        meta.origin.stamp = 9;
        assert_eq!(chunk.unwrap().meta, meta);
    }
}

#[test]
fn data_that_does_not_shrink_is_stored_as_it_is() {
    let (meta, payload) = (meta(BLOCK + 100), noise(BLOCK + 100, 1));
    for mode in Mode::all() {
        let record = encode(&mode.codec(), &meta, &payload);
        assert_eq!(record.payload.len(), payload.len());
        assert_eq!(record.payload.bytes().unwrap() == payload, !mode.seals);
        assert_decodes(&mode.codec(), &meta, &record, &payload);
    }
}

#[test]
fn a_tier_that_turns_compression_on_or_off_still_reads_its_records() {
    let (meta, payload) = (meta(4096), values(2, 4096, 1));
    for mode in Mode::all() {
        let record = encode(&mode.codec(), &meta, &payload);
        let other = Mode { compresses: !mode.compresses, ..mode }.codec();
        assert_decodes(&other, &meta, &record, &payload);

        // Only the name of an unsealed, shared record has the version in it.
        let which = u8::from(mode.is_shared && !mode.seals);
        assert_eq!(
            (other.names(), other.name(which, meta.key, meta.owner)),
            (which + 1, record.key)
        );
        let stored = record.payload.len();
        let described = other.describe(record.key, Some(meta.key), &record.header, stored);
        assert_eq!(described.unwrap().stored.name, which);
        assert_eq!(other.may_be_compressed(which), mode.seals || mode.compresses == mode.is_shared);
    }
}

#[test]
fn marks_are_of_version_2_and_never_compressed() {
    let (meta, payload) = (Meta { key: MARKS_KEY, ..meta(4096) }, vec![b' '; 4096]);
    for mode in Mode::all() {
        let codec = mode.codec().for_marks();
        let record = encode(&codec, &meta, &payload);
        assert!(is_encoded(&record.header) && record.payload.len() == 4096);
        assert_eq!(record.key == MARKS_KEY, !mode.is_shared);
        assert_decodes(&codec, &meta, &record, &payload);
    }
}

#[test]
fn a_clear_matches_the_shared_names_of_its_target_and_no_others() {
    let Meta { key, owner, .. } = meta(1);
    for codec in Mode::all().filter(|mode| mode.is_shared).map(Mode::codec) {
        let names = (0..codec.names()).map(|which| codec.name(which, key, owner));
        for name in names.chain([shared_key(key, owner)]) {
            let takes = |target| codec.filters(target).iter().any(|filter| filter.matches(&name));
            assert_eq!(owner.targets().map(takes), [true; 3]);
            let others = [Target::Model(owner.tenant), Target::Tenant(owner.model)];
            assert_eq!(others.map(takes), [false; 2]);
        }
    }
}

#[test]
fn only_a_payload_that_is_stored_as_it_is_can_be_lent() {
    let (meta, payload) = (meta(4096), values(2, 4096, 1));
    for mode in Mode::all() {
        let (codec, is_plain) = (mode.codec(), !mode.seals && !mode.compresses);
        let record = encode(&codec, &meta, &payload);
        let lent = |record: Record, was_checked| {
            let chunk = codec.lent((record.key, meta.key), record, None, was_checked);
            chunk.map(|it| it.payload.bytes().unwrap() == payload).map_err(|it| it.kind())
        };
        let expected = if is_plain { Ok(true) } else { Err(ErrorKind::Damaged) };
        assert_eq!([false, true].map(|it| lent(record.clone(), it)), [expected; 2]);
        let zeroed = Record { payload: vec![0; record.payload.len()].into(), ..record };
        assert_eq!(lent(zeroed, false), Err(ErrorKind::Damaged));
    }
}

#[test]
fn a_header_with_any_changed_or_missing_byte_is_damage() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    for codec in Mode::all().map(Mode::codec) {
        let record = encode(&codec, &meta, &payload);
        let good = record.header.as_bytes();
        for bit in 0..8 * good.len() {
            let mut changed = good.to_vec();
            changed[bit / 8] ^= 1 << (bit % 8);
            for header in [&changed, &good[..bit / 8]].map(|it| Header::new(it).unwrap()) {
                assert_damaged(&codec, &meta, &Record { header, ..record.clone() });
            }
        }
    }
}

#[test]
fn a_changed_sealed_header_is_damage_even_with_its_checksum_mended() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    for codec in Mode::sealing().map(Mode::codec) {
        let record = encode(&codec, &meta, &payload);
        let good = body(&record);
        for bit in 0..8 * good.len() {
            let mut changed = good.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            for header in [&changed, &good[..bit / 8]].map(|it| with_checksum(record.key, it)) {
                assert_damaged(&codec, &meta, &Record { header, ..record.clone() });
            }
        }
    }
}

#[test]
fn a_payload_with_any_changed_bit_gives_no_wrong_byte() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    for mode in Mode::all() {
        let codec = mode.codec();
        let record = encode(&codec, &meta, &payload);
        for bit in 0..8 * record.payload.len() {
            let mut changed = record.payload.bytes().unwrap().to_vec();
            changed[bit / 8] ^= 1 << (bit % 8);
            match decode(&codec, &meta, &Record { payload: changed.into(), ..record.clone() }) {
                Err(error) => assert_eq!(error.kind(), ErrorKind::Damaged),
                // A zstd frame has bits that mean nothing, and only a seal covers those.
                Ok(chunk) => {
                    assert!(mode.compresses && !mode.seals, "{mode:?}, bit {bit}");
                    assert_eq!(chunk.payload.bytes().unwrap(), payload);
                }
            }
        }
    }
}

#[test]
fn a_payload_of_any_other_length_is_damage() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    for codec in Mode::all().map(Mode::codec) {
        let record = encode(&codec, &meta, &payload);
        for len in (1..1010).filter(|len| *len != record.payload.len()) {
            let mut resized = record.payload.bytes().unwrap().to_vec();
            resized.resize(len, 0);
            assert_damaged(&codec, &meta, &Record { payload: resized.into(), ..record.clone() });
        }
        assert_damaged(&codec, &Meta { len: 1002, ..meta.clone() }, &record);
    }
}

#[test]
fn damage_to_any_part_of_a_payload_of_several_blocks_is_found() {
    let (len, mut random) = (2 * BLOCK + 1000, Rng::with_seed(1));
    let (meta, payload) = (meta(len), values(2, len, 1));
    for codec in Mode::all().map(Mode::codec) {
        let record = encode(&codec, &meta, &payload);
        for seed in 0..50 {
            let mut changed = record.payload.bytes().unwrap().to_vec();
            // Every other change is in the table at the end.
            let back = random.usize(16..if seed % 2 == 0 { 60 } else { changed.len() });
            changed[record.payload.len() - back..][..16].copy_from_slice(&noise(16, seed));
            assert_damaged(&codec, &meta, &Record { payload: changed.into(), ..record.clone() });
        }
    }
}

#[test]
fn no_part_of_one_chunks_record_passes_for_that_of_another() {
    let (ours, theirs) = (meta(1000), Meta { key: Key::new([9; 32]), ..meta(1000) });
    for mode in Mode::all() {
        let codec = mode.codec();
        let record = encode(&codec, &ours, &noise(1000, 1));
        let other = encode(&codec, &theirs, &noise(1000, 2));
        assert_damaged(&codec, &ours, &other);
        assert_damaged(&codec, &ours, &Record { key: record.key, ..other.clone() });
        assert_damaged(&codec, &ours, &Record { header: other.header.clone(), ..record.clone() });
        assert_damaged(&codec, &ours, &Record { payload: other.payload.clone(), ..record.clone() });
        if mode.seals {
            let header = with_checksum(record.key, &body(&other));
            assert_damaged(&codec, &ours, &Record { key: record.key, header, ..other });
        }
    }
}

#[test]
fn an_encrypted_tier_refuses_a_record_that_is_not_sealed() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    for mode in Mode::sealing() {
        let (codec, record) = (mode.codec(), encode(&mode.with_keys(&[]), &meta, &payload));
        let stored = record.payload.len();
        let described = codec.describe(record.key, Some(meta.key), &record.header, stored);
        assert_eq!(described.err(), Some(Unreadable::Unsealed));
        assert_decodes(&codec.without_keys(), &meta, &record, &payload);

        let planted = Record { key: codec.name(0, meta.key, meta.owner), ..record };
        assert_damaged(&codec, &meta, &planted);
        assert!(codec.lent((planted.key, meta.key), planted, None, true).is_err());
    }
}

#[test]
fn a_newer_version_is_incompatible_but_to_an_encrypted_tier_it_is_damage() {
    for mode in Mode::all() {
        let (codec, meta) = (mode.codec(), meta(1));
        let record =
            Record { header: with_checksum(meta.key, &[3, 0]), ..encode(&codec, &meta, &[1]) };
        let expected = if mode.seals { ErrorKind::Damaged } else { ErrorKind::Incompatible };
        assert_eq!(decode(&codec, &meta, &record).err().map(|it| it.kind()), Some(expected));
    }
}
