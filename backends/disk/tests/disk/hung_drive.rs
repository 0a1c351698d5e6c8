//! A start while one of several drives does not answer. A lease on a file stands in for that drive.

use std::{fs::File, os::fd::AsRawFd, path::Path, time::Duration};

use kvrack_backend::Settings;
use serde_json::json;

use crate::rig::{Disk, MIB, assert_says, file, folder, samples};

/// Until the result is dropped, the kernel holds up whoever opens the file for writing.
#[expect(unsafe_code)]
fn hold_up(path: &Path) -> File {
    let file = File::open(path).unwrap();
    // With no owner, no signal tells this process of the one who waits.
    for (command, argument) in [(libc::F_SETLEASE, libc::F_RDLCK), (libc::F_SETOWN, 0)] {
        // SAFETY: The descriptor is open, and both commands take an integer.
        assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }, 0);
    }
    file
}

#[test]
fn a_drive_that_hangs_at_start_costs_only_its_own_chunks_and_only_for_that_run() {
    let (hung, sound) = (folder(), folder());
    let options = json!({"path": [hung.path(), sound.path()]});
    let mut settings = Settings::new("nvme", Some(64 * MIB as u64), options);
    let (disk, records) = (Disk::open_as(&settings).unwrap(), samples(0..8, MIB));
    disk.put(&records);
    disk.close();

    // A child that another test forks could keep the old file open, and a lease is refused then.
    let (table, copy) = (file(&hung, "table"), hung.path().join("copy"));
    assert!(std::process::Command::new("cp").args([&table, &copy]).status().unwrap().success());
    std::fs::rename(copy, &table).unwrap();

    let lease = hold_up(&table);
    settings.timeout = Duration::from_secs(2);
    let disk = Disk::open_as(&settings).unwrap();
    let notice = format!("{}: its drive has failed, so it is left out", hung.path().display());
    assert!(disk.notices().contains(&format!("{notice}: no answer within 8s")));
    assert_eq!(disk.backend.metrics(), [("failed_folders".to_owned(), 1.0)]);
    let left = disk.scan();
    assert_eq!(left.len(), 4);
    disk.assert_holds(&left);
    assert_says(&disk.runtime.block_on(disk.backend.wipe()).unwrap_err(), &["not erased"]);
    disk.put(&[(8, MIB)]);
    disk.close();

    drop(lease);
    Disk::open_as(&settings).unwrap().assert_holds(&samples(0..9, MIB));
}
