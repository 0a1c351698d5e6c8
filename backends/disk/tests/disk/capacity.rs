//! The capacity is real, as `du` measures it, and all that the footprint promises fits.

use std::collections::VecDeque;

use kvrack_backend::ErrorKind;
use serde_json::json;

use crate::rig::{Disk, KIB, MIB, Sample, file, folder, samples, usage};

/// As many records of one length as the manager's account lets in.
fn a_fill(disk: &Disk, capacity: usize, len: usize) -> Vec<Sample> {
    let count = (capacity - disk.charge([])) / (disk.charge([len]) - disk.charge([]));
    samples(0..count as u64, len)
}

#[test]
fn five_times_the_capacity_stays_under_it() {
    let (folder, capacity) = (folder(), 16 * MIB);
    let paths = [folder.path().join("a"), folder.path().join("b")];
    let disk = Disk::open_with(json!({"path": paths}), capacity).unwrap();
    let (mut random, mut held, mut written) = (fastrand::Rng::with_seed(1), VecDeque::new(), 0);
    for number in 0.. {
        let len = random.usize(1..=[8 * KIB, 200 * KIB, 2 * MIB][number as usize % 3]);
        held.push_back((number, len));
        while disk.charge(held.iter().map(|sample| sample.1)) > capacity {
            disk.remove(&[held.pop_front().unwrap()]);
        }
        disk.put(&[(number, len)]);
        assert!(usage(&folder) <= capacity);
        written += len;
        if written > 5 * capacity {
            break;
        }
    }
    disk.assert_holds(held.make_contiguous());
}

#[test]
fn a_store_is_full_exactly_when_its_footprint_says_so() {
    for len in [1, 4 * KIB + 1, MIB] {
        let folder = folder();
        let disk = Disk::open(&folder, 4 * MIB);
        let fill = a_fill(&disk, 4 * MIB, len);
        disk.put(&fill);
        assert_eq!(disk.try_put(&[(9999, len)]).remove(0).unwrap_err().kind(), ErrorKind::Full);
        disk.flush();
        assert!(usage(&folder) <= 4 * MIB);
        disk.assert_holds(&fill);
    }
}

#[test]
fn little_of_the_capacity_is_overhead() {
    let folder = folder();
    let disk = Disk::open(&folder, 4096 * MIB);
    assert!(a_fill(&disk, 4096 * MIB, 4 * KIB).len() > 970_000);
    assert_eq!(a_fill(&disk, 4096 * MIB, 32 * MIB).len(), 127);
}

#[test]
fn a_huge_chunk_fits_a_store_that_small_ones_have_fragmented() {
    let (folder, capacity) = (folder(), 34 * MIB);
    let disk = Disk::open(&folder, capacity);
    let fill = a_fill(&disk, capacity, 4 * KIB);
    disk.put(&fill);
    let (mut kept, evicted): (Vec<_>, Vec<_>) = fill.iter().partition(|sample| sample.0 % 21 == 0);
    disk.remove(&evicted);

    kept.push((100_000, 32 * MIB));
    disk.put(&kept[kept.len() - 1..]);
    disk.flush();
    assert!(usage(&folder) <= capacity);
    disk.assert_holds(&kept);
    drop(disk);
    Disk::open(&folder, capacity).assert_holds(&kept);
}

#[test]
fn a_smaller_capacity_keeps_what_fits_and_gives_back_the_rest() {
    let folder = folder();
    let disk = Disk::open(&folder, 32 * MIB);
    let fill = a_fill(&disk, 32 * MIB, 100);
    disk.put(&fill);
    drop(disk);

    // The table alone is now over the capacity.
    let disk = Disk::open(&folder, MIB);
    assert_eq!(disk.scan(), fill);
    assert_eq!(disk.try_put(&[(99_999, 1)]).remove(0).unwrap_err().kind(), ErrorKind::Full);
    let (kept, evicted): (Vec<_>, Vec<_>) = fill.iter().partition(|sample| sample.0 % 35 == 0);
    disk.remove(&evicted);
    assert!(usage(&folder) <= MIB);
    disk.assert_holds(&kept);
    drop(disk);
    Disk::open(&folder, MIB).assert_holds(&kept);
}

#[test]
fn a_smaller_capacity_that_the_records_fit_holds_from_the_start() {
    let folder = folder();
    let (disk, records) = (Disk::open(&folder, 8 * MIB), samples(0..40, 100 * KIB));
    disk.put(&records);
    let (kept, evicted): (Vec<_>, Vec<_>) = records.iter().partition(|sample| sample.0 % 5 == 0);
    disk.remove(&evicted);
    drop(disk);

    let disk = Disk::open(&folder, MIB);
    assert!(usage(&folder) <= MIB);
    disk.assert_holds(&kept);
}

#[test]
fn a_full_store_of_equal_chunks_reuses_their_extents() {
    let folder = folder();
    let disk = Disk::open(&folder, 2 * MIB);
    let fill = a_fill(&disk, 2 * MIB, 64 * KIB);
    disk.put(&fill);
    let lens = || ["data", "table"].map(|it| file(&folder, it).metadata().unwrap().len());
    let before = lens();
    for &(number, len) in &fill {
        disk.remove(&[(number, len)]);
        disk.put(&[(number + 1000, len)]);
        assert_eq!(lens(), before);
    }
}

#[test]
fn closing_gives_back_what_no_record_uses() {
    let folder = folder();
    let (disk, records) = (Disk::open(&folder, 64 * MIB), samples(0..4, MIB));
    disk.put(&records);
    disk.remove(&records[..3]);
    disk.close();
    assert!(usage(&folder) < MIB + 64 * KIB);
}
