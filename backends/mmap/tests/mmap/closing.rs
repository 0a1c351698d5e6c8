//! A loan outlasts its store in place, since the folder stays locked.

use std::fs::File;

use serde_json::json;
use tempfile::TempDir;

use crate::{
    rig::{Disk, KIB, MIB, assert_says, folder, overwrite, samples, usage},
    subject::{assert_is, blob},
};

/// As another process would find it.
fn is_locked(folder: &TempDir) -> bool {
    let handle = File::open(folder).unwrap();
    // A child that another test is starting may share the descriptor.
    handle.try_lock().map(|()| handle.unlock().unwrap()).is_err()
}

#[test]
fn a_close_copies_nothing_and_the_last_loan_unlocks_the_folder() {
    for last in 0..2 {
        let (folder, records) = (folder(), samples(0..2, 5000));
        let disk = Disk::open(&folder, MIB);
        disk.put(&records);
        let mut loans = vec![disk.borrow(records[0]), disk.borrow(records[1])];
        disk.remove(&records[1..]);
        disk.close();
        overwrite(&blob(&folder, 0), 4096, b"!");
        assert_eq!(loans[0].bytes().unwrap()[0], b'!');

        loans.remove(1 - last);
        assert!(is_locked(&folder));
        loans.clear();
        assert!(!is_locked(&folder));
    }
}

#[test]
fn later_owners_in_the_process_keep_lent_pages_and_count_them() {
    let (folder, records) = (folder(), samples(0..2, 400 * KIB));
    let disk = Disk::open(&folder, MIB);
    disk.put(&records);
    let loans = [disk.borrow(records[0]), disk.borrow(records[1])];
    disk.remove(&records[1..]);
    disk.close();
    for held in [&records[..1], &[]] {
        let disk = Disk::open(&folder, MIB);
        assert_says(&Disk::refusal(json!({"path": folder.path()})), &["in use"]);
        disk.assert_holds(held);
        disk.remove(held);
        assert_says(&disk.try_put(&[(2, 400 * KIB)]).remove(0).unwrap_err(), &["still lent"]);
        loans.iter().zip(&records).for_each(|(loan, sample)| assert_is(loan, *sample));
    }

    let disk = Disk::open(&folder, MIB);
    drop(loans);
    assert!(is_locked(&folder));
    disk.flush();
    assert!(usage(&folder) <= disk.charge([]));
    disk.close();
    assert!(!is_locked(&folder));
}

#[test]
fn an_open_that_fails_leaves_the_folder_to_its_loans() {
    let folder = folder();
    let disk = Disk::open(&folder, MIB);
    disk.put(&[(1, 10)]);
    let loan = disk.borrow((1, 10));
    disk.close();
    File::create(folder.path().join("kvrack-0123456789abcdef.table")).unwrap();
    assert_says(&Disk::refusal(json!({"path": folder.path()})), &["disk tier"]);
    assert!(is_locked(&folder));
    drop(loan);
    assert!(!is_locked(&folder));
}
