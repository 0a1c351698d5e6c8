//! The table of a `disk` store: its superblock, its mark and its slots.
#![no_main]

use std::sync::LazyLock;

use kvrack_disk::DiskFactory;
use kvrack_fuzz::{Edit, edit, store::Files};
use kvrack_kernels::checksum;

static SAMPLE: LazyLock<Files> = LazyLock::new(|| Files::of(&DiskFactory));

libfuzzer_sys::fuzz_target!(|input: (Option<u16>, [Option<Edit>; 2], Vec<Edit>)| {
    let (cut, [superblock, mark], slots) = input;
    let mut files = SAMPLE.clone();
    let (id, table) = (files.store_id().to_le_bytes(), files.file(".table"));
    edit(&mut table[..32], superblock.as_slice());
    edit(&mut table[1024..1040], mark.as_slice());
    let sum = checksum(&[&id, &table[1024..1040]]);
    table[1040..1048].copy_from_slice(&sum.to_le_bytes());
    edit(&mut table[4096..], &slots);
    for slot in table[4096..].chunks_exact_mut(256).filter(|slot| **slot != [0; 256]) {
        let sum = checksum(&[&id, &slot[8..]]);
        slot[..8].copy_from_slice(&sum.to_le_bytes());
    }
    table.truncate(cut.map_or(usize::MAX, usize::from));
    files.exercise(&DiskFactory);
});
