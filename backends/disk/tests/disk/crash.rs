//! An abrupt end during writes loses nothing that was flushed, and leaves no wrong byte.

use std::{
    env, fs,
    future::poll_fn,
    io::{BufRead, BufReader},
    pin::pin,
    process::{Command, Stdio},
    task::Poll,
};

use serde_json::json;

use crate::rig::{Disk, KIB, MIB, Sample, file, folder, overwrite, record, samples, usage};

const CAPACITY: usize = 8 * MIB;
/// Tells a copy of this test to be the writer, and where.
const FOLDER: &str = "DISK_TEST_WRITER_FOLDER";

fn batch(round: u64) -> Vec<Sample> {
    let len = |number: u64| 1 + (number * 7919) as usize % (200 * KIB);
    (round * 10..round * 10 + 10).map(|number| (number, len(number))).collect()
}

/// Each round stores its batch, and removes all but one record of the batch before the last.
/// The capacity is then cut to the records, and restored.
fn write_until_killed(folder: &str) {
    let disk = Disk::open(folder, CAPACITY);
    for round in 0..20 {
        disk.put(&batch(round));
        disk.remove(&round.checked_sub(2).map_or(Vec::new(), |old| batch(old).split_off(1)));
        disk.flush();
        println!("\nflushed {round}");
        disk.resize(disk.charge(disk.scan().iter().map(|sample| sample.1))).unwrap();
        disk.resize(CAPACITY).unwrap();
    }
}

#[test]
fn what_was_flushed_survives_a_kill() {
    if let Ok(folder) = env::var(FOLDER) {
        return write_until_killed(&folder);
    }
    for last in [2, 5, 9, 14] {
        let folder = folder();
        let mut writer = Command::new(env::current_exe().unwrap())
            .args(["--exact", "crash::what_was_flushed_survives_a_kill", "--nocapture"])
            .env(FOLDER, folder.path())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line == format!("flushed {last}")));
        writer.kill().unwrap();
        writer.wait().unwrap();

        let disk = Disk::open(&folder, CAPACITY);
        let held = disk.scan();
        disk.assert_holds(&held);
        assert!((0..=last).all(|round| held.contains(&batch(round)[0])));
        let mut removed = (0..=last - 2).flat_map(|round| batch(round).split_off(1));
        assert!(!removed.any(|sample| held.contains(&sample)));
        assert!(usage(&folder) <= CAPACITY);
    }
}

#[test]
fn a_runtime_that_ends_during_writes_leaves_whole_records_or_none() {
    for io in ["auto", "threads"] {
        let folder = folder();
        let disk = Disk::open_with(json!({"path": folder.path(), "io": io}), 64 * MIB).unwrap();
        // The file grows now, so that the first poll of the next put starts its I/O.
        disk.put(&[(0, 8 * MIB)]);
        let backend = disk.backend.clone();
        let records = samples(1..5, 4 * MIB).into_iter().map(record).collect();
        disk.runtime.block_on(async move {
            let mut put = pin!(backend.put(records));
            let _ = poll_fn(|context| Poll::Ready(put.as_mut().poll(context))).await;
        });
        drop(disk);

        let disk = Disk::open(&folder, 64 * MIB);
        let held = disk.scan();
        assert_eq!(held[0], (0, 8 * MIB));
        disk.assert_holds(&held);
    }
}

/// Puts `boot` in the table's mark, in place of this boot.
fn change_boot(table: &std::path::Path, boot: u64) {
    let bytes = fs::read(table).unwrap();
    let (store_id, synced, boot) = (&bytes[16..24], &bytes[1024..1032], boot.to_le_bytes());
    let sum = kvrack_kernels::checksum(&[store_id, synced, &boot]);
    overwrite(table, 1032, &[boot, sum.to_le_bytes()].concat());
}

#[test]
fn only_what_was_flushed_is_listed_after_a_reboot_or_a_failed_sync() {
    let (another_boot, sync_failed) = (77, 1);
    for boot in [another_boot, sync_failed] {
        let (folder, records) = (folder(), samples(0..6, KIB));
        let disk = Disk::open(&folder, MIB);
        disk.put(&records);
        disk.flush();
        // The highest sequence numbers go, and must not be given out again.
        disk.remove(&records[3..]);
        drop(disk);
        Disk::open(&folder, MIB).put(&records[3..]);
        change_boot(&file(&folder, "table"), boot);

        let disk = Disk::open(&folder, MIB);
        assert!(disk.notices().contains("failed sync: 3"), "{}", disk.notices());
        disk.assert_holds(&records[..3]);
        disk.put(&records[3..4]);
        drop(disk);
        Disk::open(&folder, MIB).assert_holds(&records[..4]);
    }
}
