//! Damage found at start costs only the pages that it touches, and is reported once.

use std::{fs, ops::Range};

use tempfile::TempDir;

use crate::{
    rig::{Disk, KIB, MIB, Sample, file, folder, overwrite, samples, truncate, usage},
    subject::blob,
};

/// Four fill a blob.
const PAGE: usize = 64 * KIB;

fn records() -> Vec<Sample> {
    samples(0..12, PAGE - 4 * KIB)
}

fn three_blobs() -> TempDir {
    let folder = folder();
    let disk = Disk::open(&folder, 2 * MIB);
    disk.put(&records());
    disk.close();
    folder
}

#[track_caller]
fn assert_loses(folder: &TempDir, lost: Range<usize>, notice: &str) {
    let (disk, mut kept) = (Disk::open(folder, 2 * MIB), records());
    let lost: Vec<_> = kept.drain(lost).collect();
    disk.assert_lost(lost.len() as u64, notice);
    disk.assert_holds(&kept);
    assert!(usage(folder) <= disk.charge(kept.iter().map(|sample| sample.1)));
    disk.put(&lost);
    drop(disk);

    let disk = Disk::open(folder, 2 * MIB);
    assert_eq!(disk.notices(), "");
    disk.assert_holds(&records());
}

#[test]
fn a_damaged_or_missing_index_loses_nothing_not_even_the_stores_id() {
    let folder = three_blobs();
    let id = || Disk::open(&folder, 2 * MIB).backend.info().store_id.unwrap();
    let (index, before) = (file(&folder, "json"), id());
    let whole = fs::read(&index).unwrap();
    let deep = "[".repeat(100_000);
    for text in [&b""[..], &whole[..100], b"\xff\0", br#"{"version": 1}"#, deep.as_bytes()] {
        fs::write(&index, text).unwrap();
        assert_loses(&folder, 0..0, "rebuilt the index from the blobs, as it was damaged");
    }
    fs::remove_file(&index).unwrap();
    assert_loses(&folder, 0..0, "as it was missing");
    assert_eq!(id(), before);
}

#[test]
fn an_index_that_an_editor_saved_is_still_read() {
    let folder = three_blobs();
    fs::remove_file(blob(&folder, 0)).unwrap();
    let index = file(&folder, "json");
    let text = fs::read_to_string(&index).unwrap().replace('\n', "\r\n");
    fs::write(index, format!("\u{feff}{text}")).unwrap();
    assert_loses(&folder, 0..4, "is missing");
}

#[test]
fn a_missing_blob_loses_its_own_pages() {
    let folder = three_blobs();
    fs::remove_file(blob(&folder, 1)).unwrap();
    assert_loses(&folder, 4..8, "1.blob is missing; records lost: 4");
}

#[test]
fn a_short_blob_loses_the_pages_that_are_cut() {
    for (len, first_lost) in [(0, 4), (100, 4), (PAGE, 5), (2 * PAGE + 5000, 6), (4 * PAGE - 1, 7)]
    {
        let folder = three_blobs();
        truncate(&blob(&folder, 1), len);
        assert_loses(&folder, first_lost..8, "1.blob is cut short");
    }
}

#[test]
fn a_damaged_head_loses_its_own_page() {
    for (at, bytes, lost) in
        [(40, vec![0xee], 5..6), (0, vec![0; 4096], 5..6), (0, vec![1; PAGE + 9], 5..7)]
    {
        let folder = three_blobs();
        overwrite(&blob(&folder, 1), PAGE + at, &bytes);
        assert_loses(&folder, lost, "1.blob is damaged");
    }
}

#[test]
fn of_two_pages_with_one_key_the_later_stays_and_the_earlier_never_returns() {
    let folder = folder();
    let disk = Disk::open(&folder, MIB);
    disk.put(&[(1, 100)]);
    let earlier = fs::read(blob(&folder, 0)).unwrap();
    disk.put(&[(1, 200), (2, 5000)]);
    drop(disk);
    // As after a kill between a put's commit and its erasing of the old page.
    overwrite(&blob(&folder, 0), 0, &earlier[..8 * KIB]);

    let disk = Disk::open(&folder, MIB);
    disk.assert_holds(&[(1, 200), (2, 5000)]);
    disk.remove(&[(1, 200)]);
    drop(disk);
    Disk::open(&folder, MIB).assert_holds(&[(2, 5000)]);
}
