//! A loan is the page itself, and hints move it into and out of RAM.

use std::{fs, os::unix::fs::FileExt};

use kvrack_backend::{Buffer, Hint};
use serde_json::json;

use crate::{
    rig::{Disk, MIB, folder, overwrite},
    subject::{assert_is, blob},
};

/// Whether the loan's first byte is in this process's resident set.
fn is_resident(loan: &Buffer) -> bool {
    let (page, mut entry) = (loan.span().addr().get() / rustix::param::page_size(), [0; 8]);
    let map = fs::File::open("/proc/self/pagemap").unwrap();
    map.read_exact_at(&mut entry, page as u64 * 8).unwrap();
    u64::from_ne_bytes(entry) >> 63 == 1
}

#[test]
fn a_loan_is_the_files_own_memory() {
    let folder = folder();
    let disk = Disk::open(&folder, MIB);
    disk.put(&[(1, 5000)]);
    let loan = disk.borrow((1, 5000));
    assert!(loan.is_aligned());
    overwrite(&blob(&folder, 0), 4096, b"!");
    assert_eq!(loan.bytes().unwrap()[0], b'!');
}

#[test]
fn a_purge_leaves_the_resident_set_and_loses_no_byte() {
    let (folder, sample) = (folder(), (1, MIB));
    for options in [json!({}), json!({"path": folder.path()})] {
        let disk = Disk::open_with(options, 2 * MIB).unwrap();
        disk.put(&[sample]);
        let loan = disk.borrow(sample);
        for _ in ["dirty", "flushed"] {
            assert_is(&loan, sample);
            assert!(is_resident(&loan));
            disk.hint(sample, Hint::Purge);
            assert!(!is_resident(&loan));
            disk.flush();
        }
        disk.hint(sample, Hint::Prefetch);
        assert_is(&loan, sample);
    }
}
