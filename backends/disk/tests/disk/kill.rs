//! `kill -9` during writes loses nothing that was flushed, and leaves no wrong byte.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use crate::rig::{Disk, KIB, MIB, Sample, folder, usage};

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
            .args(["--exact", "kill::what_was_flushed_survives_a_kill", "--nocapture"])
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
