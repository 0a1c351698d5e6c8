//! Damage to any file costs the records that it touches, and never the start.
//!
//! Every backend that is built on the store runs this file, beside `rig` and its own `subject`.

use std::fs;

use kvrack_backend::ErrorKind;
use tempfile::TempDir;

use super::{
    rig::{Disk, KIB, MIB, Sample, file, folder, overwrite, samples, slot_at, truncate},
    subject,
};

const LEN: usize = 8 * KIB;

/// Record `n` has slot `n`, and its payload starts at `n * LEN`.
fn ten_records() -> (TempDir, Vec<Sample>) {
    let (folder, records) = (folder(), samples(0..10, LEN));
    let disk = Disk::open(&folder, MIB);
    disk.put(&records);
    disk.close();
    (folder, records)
}

/// Only `kept` are left, a notice says so once, and the lost ones can be stored again.
#[track_caller]
fn assert_recovers(folder: &TempDir, kept: &[Sample], notice: &str) {
    let disk = Disk::open(folder, MIB);
    assert!(disk.notices().contains(notice), "{}", disk.notices());
    let lost = notice.split_once("cut off: ").map_or(0, |(_, count)| count.parse().unwrap());
    assert_eq!(disk.backend.info().lost_records, lost);
    disk.assert_holds(kept);
    disk.put(&samples(0..10, LEN));
    drop(disk);
    let disk = Disk::open(folder, MIB);
    assert!(!disk.notices().contains("damaged"), "{}", disk.notices());
    disk.assert_holds(&samples(0..10, LEN));
}

#[test]
fn torn_slots_are_dropped_and_counted() {
    let (folder, records) = ten_records();
    overwrite(&file(&folder, "table"), slot_at(0), &[0; 40]);
    overwrite(&file(&folder, "table"), slot_at(1) + 255, &[1]);
    truncate(&file(&folder, "table"), slot_at(9) + 50);
    assert_recovers(&folder, &records[2..9], "damaged or cut off: 3");
}

#[test]
fn a_damaged_superblock_costs_no_record() {
    let (folder, records) = ten_records();
    overwrite(&file(&folder, "table"), 0, &[0xff; 4096]);
    assert_recovers(&folder, &records, "superblock");
}

#[test]
fn a_table_of_noise_leaves_an_empty_store() {
    let (folder, _) = ten_records();
    let mut noise = vec![0; slot_at(100)];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    fs::write(file(&folder, "table"), noise).unwrap();
    assert_recovers(&folder, &[], "cut off: 100");
}

#[test]
fn a_deleted_table_leaves_an_empty_store() {
    let (folder, _) = ten_records();
    fs::remove_file(file(&folder, "table")).unwrap();
    assert_recovers(&folder, &[], "superblock");
}

#[test]
fn a_truncated_data_file_keeps_the_records_that_are_whole() {
    let (folder, records) = ten_records();
    truncate(&file(&folder, "data"), 5 * LEN - 1);
    assert_recovers(&folder, &records[..4], "cut off: 6");
}

#[test]
fn a_deleted_data_file_leaves_an_empty_store() {
    let (folder, _) = ten_records();
    fs::remove_file(file(&folder, "data")).unwrap();
    assert_recovers(&folder, &[], "cut off: 10");
}

#[test]
fn damage_while_open_fails_only_the_reads_that_meet_it() {
    for mut options in subject::engines() {
        let (folder, records) = ten_records();
        options["path"] = serde_json::json!(folder.path());
        let disk = Disk::open_with(options, MIB).unwrap();
        overwrite(&file(&folder, "table"), slot_at(0) + 70, b"?");
        truncate(&file(&folder, "data"), 9 * LEN + 100);

        let results = disk.get(&records).into_iter().map(|it| it.map_err(|error| error.kind()));
        let damaged = Err(ErrorKind::Damaged);
        assert_eq!(
            results.collect::<Vec<_>>(),
            [&[damaged][..], &[Ok(true); 8], &[damaged]].concat()
        );
        assert_eq!(disk.scan(), records[1..]);
        disk.put(&[records[0], records[9]]);
        disk.assert_holds(&records);
    }
}

/// What power loss leaves when a new slot reached the disk, and the erasing of an old one did not.
fn with_an_old_slot_back(change: impl Fn(&Disk), expected: &[Sample]) {
    for is_first in [true, false] {
        let folder = folder();
        let disk = Disk::open(&folder, MIB);
        disk.put(&[(1, 100)]);
        let table = file(&folder, "table");
        let old = fs::read(&table).unwrap().split_off(slot_at(0));
        change(&disk);
        drop(disk);
        let new = fs::read(&table).unwrap().split_off(slot_at(0));
        overwrite(&table, slot_at(0), &if is_first { [old, new] } else { [new, old] }.concat());

        let disk = Disk::open(&folder, MIB);
        disk.assert_holds(expected);
        // The loser must not return once the winner is gone.
        disk.remove(expected);
        drop(disk);
        Disk::open(&folder, MIB).assert_holds(&[]);
    }
}

#[test]
fn of_two_slots_for_one_key_the_later_wins() {
    with_an_old_slot_back(|disk| disk.put(&[(1, 200)]), &[(1, 200)]);
}

#[test]
fn of_two_slots_for_one_extent_the_later_wins() {
    let reuse = |disk: &Disk| {
        disk.remove(&[(1, 100)]);
        disk.put(&[(2, LEN)]);
    };
    with_an_old_slot_back(reuse, &[(2, LEN)]);
}
