//! The index of an `mmap` store, and the heads of its pages.
#![no_main]

use std::sync::LazyLock;

use kvrack_fuzz::{Edit, edit, store::Files};
use kvrack_kernels::checksum;
use kvrack_mmap::MmapFactory;

const BLOCK: usize = 4096;

static SAMPLE: LazyLock<Files> = LazyLock::new(|| Files::of(&MmapFactory));

libfuzzer_sys::fuzz_target!(|input: (Option<u16>, Vec<Edit>, [Vec<Edit>; 5])| {
    let (cut, index, heads) = input;
    let mut files = SAMPLE.clone();
    edit(files.file(".index.json"), &index);
    let (id, blob) = (files.store_id(), files.file(".0.blob"));
    let pages = blob.chunks_mut(BLOCK).enumerate().filter(|(_, it)| it.starts_with(b"KVRACKPG"));
    for ((number, block), edits) in pages.zip(heads) {
        edit(&mut block[16..256], &edits);
        let place = [id, 0, (number * BLOCK) as u64].map(u64::to_le_bytes);
        let sum = checksum(&[place.as_flattened(), &block[16..256]]);
        block[8..16].copy_from_slice(&sum.to_le_bytes());
    }
    blob.truncate(cut.map_or(usize::MAX, usize::from));
    files.exercise(&MmapFactory);
});
