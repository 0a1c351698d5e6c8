//! A new capacity holds at once, as `du` measures it, and costs no record.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
};

use kvrack_backend::ErrorKind;
use serde_json::json;

use crate::rig::{Disk, KIB, MIB, Sample, assert_says, folder, samples, usage};

/// Stores the records and removes all but each `nth`, so that the survivors lie everywhere.
fn scatter(disk: &Disk, records: &[Sample], nth: u64) -> Vec<Sample> {
    disk.put(records);
    let (kept, evicted): (Vec<_>, Vec<_>) = records.iter().partition(|it| it.0 % nth == nth - 1);
    disk.remove(&evicted);
    kept
}

fn is_full_for(disk: &Disk, len: usize) -> bool {
    disk.try_put(&[(99_999, len)]).remove(0).is_err_and(|error| error.kind() == ErrorKind::Full)
}

#[test]
fn a_shrink_to_the_last_byte_keeps_scattered_records_for_any_later_capacity() {
    // With the short records, the table alone is over the new capacity.
    for (records, nth) in [(samples(0..60, 100 * KIB), 6), (samples(0..2000, 100), 40)] {
        let folder = folder();
        let disk = Disk::open(&folder, 16 * MIB);
        let kept = scatter(&disk, &records, nth);
        disk.flush();
        let (exact, info) = (disk.charge(kept.iter().map(|it| it.1)), disk.backend.info());
        assert!(usage(&folder) > 4 * exact);

        disk.resize(exact).unwrap();
        assert!(usage(&folder) <= exact);
        assert!(is_full_for(&disk, 1));
        assert_eq!(disk.backend.info(), info);
        disk.assert_holds(&kept);
        drop(disk);
        for capacity in [exact, 16 * MIB, exact / 2, 64 * MIB] {
            let disk = Disk::open(&folder, capacity);
            assert_eq!(disk.notices(), info.notices.join("\n"));
            disk.assert_holds(&kept);
        }
    }
}

#[test]
fn growth_admits_more_and_takes_no_space_before_it_is_used() {
    let (folder, records) = (folder(), samples(0..7, MIB));
    let disk = Disk::open(&folder, 2 * MIB);
    disk.put(&records[..1]);
    assert!(is_full_for(&disk, MIB));
    disk.resize(8 * MIB).unwrap();
    assert!(usage(&folder) <= 2 * MIB);
    disk.put(&records[1..]);
    assert!(is_full_for(&disk, MIB) && usage(&folder) <= 8 * MIB);
    disk.assert_holds(&records);
}

#[test]
fn a_refused_capacity_changes_nothing() {
    let (folder, records) = (folder(), samples(0..3, MIB));
    let disk = Disk::open(&folder, 4 * MIB);
    disk.put(&records[..2]);
    let before = usage(&folder);
    for (capacity, kind, says) in [
        (usize::MAX, ErrorKind::Full, "free some space"),
        (1 << 60, ErrorKind::Full, "free some space"),
        (2 * MIB, ErrorKind::Full, "remove some first"),
        (0, ErrorKind::Config, "give at least 69KiB"),
    ] {
        let error = disk.resize(capacity).unwrap_err();
        assert_says(&error, &[says]);
        assert_eq!((error.kind(), usage(&folder)), (kind, before));
    }
    disk.put(&records[2..]);
    assert!(is_full_for(&disk, MIB));
    disk.assert_holds(&records);
}

#[test]
fn it_shrinks_and_grows_while_others_read_and_write() {
    let (folder, small, large) = (folder(), 3 * MIB, 12 * MIB);
    let paths = [folder.path().join("a"), folder.path().join("b")];
    let disk = Disk::open_with(json!({"path": paths}), large).unwrap();
    let kept = scatter(&disk, &samples(0..100, 50 * KIB), 10);
    let (is_done, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    // All that it holds at once fits the small capacity, so no put may fail.
    let churn = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        while !is_done.load(SeqCst) {
            let batch = samples(seed * 1000..seed * 1000 + 4, random.usize(1..200 * KIB));
            disk.put(&batch);
            let all = [&*batch, &kept].concat();
            assert_eq!(disk.get(&all), vec![Ok(true); all.len()]);
            disk.remove(&batch);
            rounds.fetch_add(1, SeqCst);
        }
    };
    thread::scope(|scope| {
        let others = [1, 2].map(|seed| scope.spawn(move || churn(seed)));
        let (disk, folder, rounds) = (&disk, &folder, &rounds);
        let resizes = scope.spawn(move || {
            for round in 0.. {
                if round >= 8 && rounds.load(SeqCst) >= 40
                    || others.iter().any(|it| it.is_finished())
                {
                    break;
                }
                let filler = samples(5000..5080, 100 * KIB);
                disk.resize(large).unwrap();
                disk.put(&filler);
                disk.remove(&filler);
                disk.resize(small).unwrap();
                // The files are measured one after the other, while space moves between them.
                assert!((0..10).any(|_| usage(folder) <= small));
            }
        });
        let ended = resizes.join();
        is_done.store(true, SeqCst);
        ended.unwrap();
    });
    assert!(usage(&folder) <= small);
    disk.assert_holds(&kept);
}
