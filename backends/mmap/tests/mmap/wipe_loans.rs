//! What a wipe does about pages that are lent, cut off or cannot be punched.

use std::{thread, time::Duration};

use crate::{
    rig::{Disk, MIB, assert_says, folder, samples, truncate},
    seccomp::refusing,
    subject::{assert_is, blob},
    wipe::found_in,
};

#[test]
fn a_lent_page_stays_whole_and_is_erased_once_it_is_returned_with_no_further_call() {
    for is_reopened in [false, true] {
        let (folder, records) = (folder(), samples(1..4, 5000));
        let mut disk = Disk::open(&folder, MIB);
        disk.put(&records);
        let loan = disk.borrow(records[0]);
        if is_reopened {
            disk.close();
            disk = Disk::open(&folder, MIB);
        }
        disk.remove(&records[..2]);
        disk.wipe();
        assert_eq!(found_in(&folder, &records), [records[0], records[2]]);
        assert_is(&loan, records[0]);
        drop(loan);
        // The limit only ends a test that has failed.
        let is_erased = (0..6000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            found_in(&folder, &records) == records[2..]
        });
        assert!(is_erased);
    }
}

#[test]
fn a_page_that_is_lent_past_a_close_is_erased_at_the_next_open() {
    let (folder, records) = (folder(), samples(1..3, 5000));
    let disk = Disk::open(&folder, MIB);
    disk.put(&records);
    let loan = disk.borrow(records[0]);
    disk.remove(&records[..1]);
    disk.wipe();
    disk.close();
    drop(loan);
    let _disk = Disk::open(&folder, MIB);
    assert_eq!(found_in(&folder, &records), records[1..]);
}

#[test]
fn nothing_stays_of_a_page_that_was_cut_in_the_middle_of_a_block() {
    let (folder, records) = (folder(), samples(1..3, 4000));
    let disk = Disk::open(&folder, MIB);
    disk.put(&records);
    disk.close();
    truncate(&blob(&folder, 0), 3 * 4096 + 1000);
    Disk::open(&folder, MIB).wipe();
    assert_eq!(found_in(&folder, &records), records[..1]);
}

#[test]
fn a_page_that_cannot_be_punched_fails_the_wipe() {
    let (folder, records) = (folder(), samples(1..3, 5000));
    let disk = Disk::open(&folder, MIB);
    disk.put(&records);
    refusing(libc::SYS_fallocate, None, libc::EIO, || {
        // The threads of a new runtime have the filter.
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let disk = Disk { backend: disk.backend.clone(), runtime };
        disk.remove(&records[..1]);
        assert_says(&disk.runtime.block_on(disk.backend.wipe()).unwrap_err(), &["punching"]);
    });
    disk.wipe();
    assert_eq!(found_in(&folder, &records), records[1..]);
}
