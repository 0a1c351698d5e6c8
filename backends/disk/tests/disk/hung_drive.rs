//! A start while one of several drives does not answer. A lease on a file stands in for that drive.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    path::Path,
    process::Command,
    time::Duration,
};

use kvrack_backend::{ErrorKind, Settings};
use serde_json::json;

use crate::rig::{Disk, MIB, assert_says, file, folder, samples};

/// Until the result is dropped, the kernel holds up whoever opens the table for writing.
#[expect(unsafe_code)]
fn hold_up(folder: impl AsRef<Path>) -> File {
    // A lease is refused on a file that is open for writing, as the old one may still be in a child
    // that another test has forked.
    let (table, copy) = (file(&folder, "table"), folder.as_ref().join("copy"));
    assert!(Command::new("cp").args([&table, &copy]).status().unwrap().success());
    fs::rename(copy, &table).unwrap();

    let file = File::open(table).unwrap();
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

    let lease = hold_up(&hung);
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

#[test]
fn no_second_store_is_begun_beside_a_drive_that_hangs() {
    let (hung, new) = (folder(), folder());
    let disk = Disk::open(&hung, 64 * MIB);
    disk.put(&[(1, 10)]);
    disk.close();

    let (lease, options) = (hold_up(&hung), json!({"path": [new.path(), hung.path()]}));
    let mut settings = Settings::new("nvme", Some(64 * MIB as u64), options.clone());
    settings.timeout = Duration::from_secs(2);
    let error = Disk::open_as(&settings).err().unwrap();
    assert_says(&error, &[hung.path().to_str().unwrap(), "no other folder holds the store"]);

    drop(lease);
    Disk::open_with(options, 64 * MIB).unwrap().assert_holds(&[(1, 10)]);
}

#[test]
fn if_every_drive_hangs_the_start_fails_and_names_one() {
    let folders = [folder(), folder()];
    let options = json!({"path": [folders[0].path(), folders[1].path()]});
    let mut settings = Settings::new("nvme", Some(MIB as u64), options);
    Disk::open_as(&settings).unwrap().close();

    let _leases = folders.each_ref().map(hold_up);
    settings.timeout = Duration::from_millis(25);
    let error = Disk::open_as(&settings).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_says(&error, &[folders[0].path().to_str().unwrap(), "no answer within 100ms"]);
}
