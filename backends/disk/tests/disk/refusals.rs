//! A system that refuses something: each fallback is reported, and no failure counts as success.
//!
//! The refusals are real. A seccomp filter makes them, on a thread that the test starts for it and
//! on the threads that this one starts.

use kvrack_backend::ErrorKind;
use seccompiler::SeccompCmpOp;
use serde_json::json;

use crate::{
    rig::{Disk, KIB, MIB, assert_says, folder, samples, slot_at, usage},
    seccomp::refusing,
    wipe::{self, found_in},
};

/// With `auto` it works and says so. With `key` set to `demand` it does not start.
fn assert_falls_back(notice: &str, key: &str, demand: &str) {
    let (folder, records) = (folder(), samples(0..3, 5000));
    let disk = Disk::open(&folder, MIB);
    assert!(disk.notices().contains(notice), "{}", disk.notices());
    disk.put(&records);
    disk.assert_holds(&records);
    disk.close();

    let error = Disk::refusal(json!({"path": folder.path(), key: demand}));
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_says(&error, &[&format!("options.{key}"), notice, "set it to auto"]);
}

#[test]
fn without_io_uring_threads_take_over() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        refusing(call, None, libc::EPERM, || assert_falls_back("io_uring", "io", "uring"));
    }
}

#[test]
fn without_direct_io_the_page_cache_takes_over() {
    let setting_flags = Some((1, SeccompCmpOp::Eq, libc::F_SETFL as usize));
    let test = || assert_falls_back("O_DIRECT", "direct", "true");
    refusing(libc::SYS_fcntl, setting_flags, libc::EINVAL, test);
}

#[test]
fn without_holes_the_capacity_still_holds() {
    refusing(libc::SYS_fallocate, None, libc::EOPNOTSUPP, || {
        let folder = folder();
        let (disk, records) = (Disk::open(&folder, MIB), samples(0..9, 100 * KIB));
        assert!(disk.notices().contains("cannot punch holes"));
        disk.put(&records);
        disk.remove(&[records[1], records[3], records[5]]);
        assert_eq!(disk.try_put(&[(9, 300 * KIB)]).remove(0).unwrap_err().kind(), ErrorKind::Full);
        disk.remove(&[records[2]]);
        disk.put(&[(9, 300 * KIB)]);
        assert!(usage(&folder) <= MIB);
    });
}

#[test]
fn a_disk_with_no_room_ahead_still_takes_what_fits() {
    let over_64_kib = Some((3, SeccompCmpOp::Gt, 64 * KIB));
    refusing(libc::SYS_fallocate, over_64_kib, libc::ENOSPC, || {
        let folder = folder();
        let disk = Disk::open(&folder, 64 * MIB);
        let results = disk.try_put(&[(1, 10), (2, MIB), (3, 10)]);
        assert_eq!(results[1].as_ref().unwrap_err().kind(), ErrorKind::Full);
        disk.assert_holds(&[(1, 10), (3, 10)]);
    });
}

#[test]
fn a_write_that_fails_halfway_is_a_miss_also_after_reopening() {
    let (folder, past_4_mib) = (folder(), Some((3, SeccompCmpOp::Ge, 4 * MIB)));
    refusing(libc::SYS_pwritev, past_4_mib, libc::ENOSPC, || {
        let disk = Disk::open_with(json!({"path": folder.path(), "io": "threads"}), 64 * MIB);
        let disk = disk.unwrap();
        disk.put(&[(1, 10)]);
        assert_eq!(disk.try_put(&[(2, 8 * MIB)]).remove(0).unwrap_err().kind(), ErrorKind::Full);
        disk.assert_holds(&[(1, 10)]);
    });
    Disk::open(&folder, 64 * MIB).assert_holds(&[(1, 10)]);
}

#[test]
fn a_table_that_cannot_grow_fails_the_put_and_nothing_else() {
    let (folder, past_two_slots) = (folder(), Some((3, SeccompCmpOp::Ge, slot_at(2))));
    refusing(libc::SYS_pwrite64, past_two_slots, libc::ENOSPC, || {
        let disk = Disk::open(&folder, MIB);
        disk.put(&[(1, 10), (2, 10)]);
        disk.remove(&[(1, 10)]);
        // The first of these gets a slot before the second fails.
        assert!(disk.try_put(&[(3, 10), (4, 10)]).iter().all(Result::is_err));
        disk.flush();
        disk.assert_holds(&[(2, 10)]);
    });
    Disk::open(&folder, MIB).assert_holds(&[(2, 10)]);
}

#[test]
fn a_flush_that_the_disk_refuses_is_not_acknowledged() {
    let folder = folder();
    let disk = Disk::open(&folder, MIB);
    disk.put(&[(1, 10)]);
    refusing(libc::SYS_fdatasync, None, libc::EIO, || {
        // The threads of a new runtime have the filter.
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        assert_eq!(runtime.block_on(disk.backend.flush()).unwrap_err().kind(), ErrorKind::Io);
    });
}

#[test]
fn a_wipe_punches_where_it_cannot_zero_a_range_and_writes_zeros_where_it_can_do_neither() {
    let zero_range = (libc::FALLOC_FL_ZERO_RANGE | libc::FALLOC_FL_KEEP_SIZE) as usize;
    for when in [Some((1, SeccompCmpOp::Eq, zero_range)), None] {
        let test = wipe::removed_and_replaced_records_are_erased_and_their_neighbours_stay;
        refusing(libc::SYS_fallocate, when, libc::EOPNOTSUPP, test);
    }
}

#[test]
fn a_wipe_that_the_disk_refuses_fails_and_the_next_one_makes_up_for_it() {
    let (folder, records) = (folder(), samples(1..3, 5000));
    let disk = Disk::open(&folder, MIB);
    disk.put(&records);
    disk.remove(&records[..1]);
    refusing(libc::SYS_fallocate, None, libc::EIO, || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        assert_says(&runtime.block_on(disk.backend.wipe()).unwrap_err(), &["erasing"]);
    });
    assert_eq!(found_in(&folder, &records), records);
    disk.wipe();
    assert_eq!(found_in(&folder, &records), records[1..]);
}
