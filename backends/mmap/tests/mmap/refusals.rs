//! A disk that is full or failing gives errors, and never a signal or a false success.

use std::{env, process::Command};

use kvrack_backend::ErrorKind;
use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::SeccompCmpOp;
use serde_json::json;

use crate::{
    rig::{Disk, KIB, MIB, assert_says, folder, samples, usage},
    seccomp::refusing,
    subject::assert_is,
};

/// Tells a copy of the test to lower its own limit.
const IS_CHILD: &str = "MMAP_TEST_IS_CHILD";

#[track_caller]
fn assert_full(disk: &Disk, len: usize) {
    assert_eq!(disk.try_put(&[(99, len)]).remove(0).unwrap_err().kind(), ErrorKind::Full);
}

#[test]
fn a_full_disk_refuses_puts_and_still_opens_lends_and_removes() {
    let (folder, records) = (folder(), samples(0..2, 5000));
    Disk::open(&folder, 8 * MIB).put(&records);
    let reserving = (1, SeccompCmpOp::Eq, libc::FALLOC_FL_KEEP_SIZE as usize);
    refusing(libc::SYS_fallocate, Some(reserving), libc::ENOSPC, || {
        let disk = Disk::open(&folder, 8 * MIB);
        // In the blob that there is, and in a new one.
        assert_full(&disk, 10);
        assert_full(&disk, MIB);
        assert_is(&disk.borrow(records[0]), records[0]);
        disk.remove(&records[..1]);
        disk.close();
    });
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    Disk::open(&folder, 8 * MIB).assert_holds(&records[1..]);
}

#[test]
fn a_write_that_fails_leaves_no_record_and_takes_no_space() {
    let folder = folder();
    refusing(libc::SYS_pwrite64, Some((2, SeccompCmpOp::Gt, 4 * KIB)), libc::ENOSPC, || {
        let disk = Disk::open(&folder, MIB);
        disk.put(&[(99, 10)]);
        assert_full(&disk, 200 * KIB);
        disk.assert_holds(&[(99, 10)]);
        assert!(usage(&folder) <= disk.charge([10]));
    });
    Disk::open(&folder, MIB).assert_holds(&[(99, 10)]);
}

#[test]
fn a_limit_on_the_size_of_files_is_an_error_and_no_signal() {
    if env::var_os(IS_CHILD).is_none() {
        let name = "refusals::a_limit_on_the_size_of_files_is_an_error_and_no_signal";
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args(["--exact", name]).env(IS_CHILD, "1").output().unwrap();
        return assert!(
            String::from_utf8_lossy(&output.stdout).contains(" 1 passed"),
            "{output:?}"
        );
    }
    let limit = Some(100 * KIB as u64);
    setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
    let (folder, records) = (folder(), samples(0..9, 30 * KIB));
    for options in [json!({}), json!({"path": folder.path()})] {
        let disk = Disk::open_with(options, 8 * MIB).unwrap();
        assert_full(&disk, 200 * KIB);
        disk.put(&records);
        disk.assert_holds(&records);
    }
}

#[test]
fn a_file_system_without_holes_is_refused() {
    let folder = folder();
    refusing(libc::SYS_fallocate, None, libc::EOPNOTSUPP, || {
        assert_says(&Disk::refusal(json!({"path": folder.path()})), &["cannot punch holes"]);
    });
}

#[test]
fn after_a_failed_sync_of_a_put_a_removal_or_the_folder_no_flush_is_acknowledged() {
    let changes: [(_, fn(&Disk)); 3] = [
        (libc::SYS_fdatasync, |disk| disk.put(&[(3, 10)])),
        (libc::SYS_fdatasync, |disk| disk.remove(&[(1, 10)])),
        (libc::SYS_fsync, |disk| disk.remove(&[(1, 10), (2, 10)])),
    ];
    for (call, change) in changes {
        let folder = folder();
        let disk = Disk::open(&folder, MIB);
        disk.put(&[(1, 10), (2, 10)]);
        disk.flush();
        change(&disk);
        refusing(call, None, libc::EIO, || {
            // The threads of a new runtime have the filter.
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            assert_says(&runtime.block_on(disk.backend.flush()).unwrap_err(), &["syncing"]);
        });
        assert_says(&disk.runtime.block_on(disk.backend.flush()).unwrap_err(), &["reopened"]);
    }
}
