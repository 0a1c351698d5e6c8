//! What a key hides, and how keys rotate.

use std::collections::HashSet;

use kvrack_backend::Record;
use kvrack_chunk::{MARKS_KEY, Meta, Unreadable};
use kvrack_kernels::checksum;

use crate::rig::{Mode, NEW_KEY, OLD_KEY, assert_damaged, assert_decodes, encode, meta, values};

#[test]
fn no_key_owner_stamp_checksum_or_payload_shows_in_a_sealed_record() {
    let (meta, payload) = (meta(4096), values(2, 4096, 1));
    let Meta { key, parent, namespace, owner, origin, .. } = meta;
    let keys = [key, parent.unwrap(), namespace].map(|key| key.as_bytes()[16..24].to_vec());
    let words = [owner.model, owner.tenant, origin.stamp, checksum(&[&payload])];
    let low_bytes: Vec<u8> = payload.iter().step_by(2).take(8).copied().collect();
    for mode in Mode::all() {
        let Record { key, header, payload: stored } = encode(&mode.codec(), &meta, &payload);
        let all = [key.as_bytes(), header.as_bytes(), stored.bytes().unwrap()].concat();
        let shows = |secret: &[u8]| all.windows(secret.len()).any(|it| it == secret);
        // The modes that do not seal prove that the search finds what is there.
        for secret in keys.iter().cloned().chain(words.map(|it| it.to_le_bytes().to_vec())) {
            assert_eq!(shows(&secret), !mode.seals, "{mode:?}, {secret:x?}");
        }
        assert_eq!(shows(&payload[..8]) || shows(&low_bytes), !mode.seals);
        for half in [owner.model, owner.tenant].map(|id| (id as u32).to_be_bytes()) {
            let is_in_name = key.as_bytes().windows(4).any(|it| it == half);
            assert_eq!(is_in_name, mode.is_shared && !mode.seals);
        }
    }
}

#[test]
fn the_same_chunk_is_never_sealed_the_same_way_twice() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    for mode in Mode::sealing() {
        // A new codec stands for another host, or for a restart.
        let records: Vec<_> = (0..100).map(|_| encode(&mode.codec(), &meta, &payload)).collect();
        let distinct =
            |part: fn(&Record) -> &[u8]| records.iter().map(part).collect::<HashSet<_>>().len();
        assert_eq!(distinct(|it| it.key.as_bytes()), 1);
        assert_eq!(distinct(|it| &it.header.as_bytes()[8..20]), 100, "the salts");
        assert_eq!(distinct(|it| &it.header.as_bytes()[36..52]), 100, "the fields");
        assert_eq!(distinct(|it| &it.payload.bytes().unwrap()[..16]), 100, "the payloads");
        let mixed = Record { payload: records[1].payload.clone(), ..records[0].clone() };
        assert_damaged(&mode.codec(), &meta, &mixed);
    }
}

#[test]
fn like_payloads_have_one_length_when_they_are_sealed() {
    for mode in Mode::all().filter(|mode| mode.compresses) {
        let len = |seed: u64| {
            let mut payload = values(2, 1 << 16, seed);
            payload[1..].iter_mut().step_by(2).take(10 * seed as usize).for_each(|it| *it = 0x3c);
            encode(&mode.codec(), &meta(1 << 16), &payload).payload.len()
        };
        let lens: HashSet<_> = (0..10).map(len).collect();
        assert_eq!(lens.len() == 1, mode.seals, "{lens:?}");
    }
}

#[test]
fn hosts_that_are_one_step_apart_in_a_rotation_read_each_others_records() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    let steps: [&[_]; 4] = [&[OLD_KEY], &[OLD_KEY, NEW_KEY], &[NEW_KEY, OLD_KEY], &[NEW_KEY]];
    for mode in Mode::sealing() {
        for (writer, reader) in steps.windows(2).flat_map(|it| [(it[0], it[1]), (it[1], it[0])]) {
            let record = encode(&mode.with_keys(writer), &meta, &payload);
            let which = reader.iter().position(|key| *key == writer[0]).unwrap() as u8;
            let (codec, stored) = (mode.with_keys(reader), record.payload.len());
            assert_eq!(usize::from(codec.names()), reader.len());
            assert_eq!(codec.name(which, meta.key, meta.owner), record.key);
            let described = codec.describe(record.key, None, &record.header, stored).unwrap();
            assert_eq!(described.stored.name, which);
            assert_decodes(&codec, &meta, &record, &payload);
            for target in meta.owner.targets().into_iter().filter(|_| mode.is_shared) {
                assert!(codec.filters(target).iter().any(|filter| filter.matches(&record.key)));
            }
        }
    }
}

#[test]
fn a_record_under_a_key_that_is_not_listed_is_told_apart_from_damage() {
    let (meta, payload) = (meta(1000), values(2, 1000, 1));
    for mode in Mode::sealing() {
        let record = encode(&mode.codec(), &meta, &payload);
        for codec in [mode.with_keys(&[NEW_KEY]), mode.with_keys(&[])] {
            assert_ne!(codec.name(0, meta.key, meta.owner), record.key);
            let described = codec.describe(record.key, None, &record.header, record.payload.len());
            assert_eq!(described.err(), Some(Unreadable::UnknownKey));
            assert_damaged(&codec, &meta, &record);
        }
    }
}

#[test]
fn an_owned_tiers_marks_have_one_name_under_every_key() {
    for mode in Mode::sealing() {
        let name = |key| mode.with_keys(&[key]).name(0, MARKS_KEY, meta(1).owner);
        assert_eq!(name(OLD_KEY) == name(NEW_KEY), !mode.is_shared);
    }
}

#[test]
fn a_key_that_is_listed_twice_counts_once() {
    for mode in Mode::sealing() {
        assert_eq!(mode.with_keys(&[OLD_KEY, NEW_KEY, OLD_KEY]).names(), 2);
    }
}
