//! A blob that another program cuts short under its owner gives errors, and never zeros.

use std::fs;

use kvrack_backend::ErrorKind;

use crate::{
    rig::{Disk, KIB, MIB, Sample, folder, samples, truncate},
    subject::blob,
};

/// Four fill a blob.
const PAGE: usize = 64 * KIB;
const LEN: usize = PAGE - 4 * KIB;

#[track_caller]
fn assert_damaged(disk: &Disk, sample: Sample) {
    assert_eq!(disk.try_borrow(sample).err().map(|it| it.kind()), Some(ErrorKind::Damaged));
    assert_eq!(disk.get(&[sample]).remove(0).unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn no_later_change_makes_a_cut_blob_long_again() {
    let changes: [fn(&Disk); 4] = [
        |_| (),
        |disk| disk.remove(&[(2, LEN)]),
        |disk| disk.put(&[(2, 300 * KIB)]),
        |disk| disk.put(&[(3, LEN)]),
    ];
    for change in changes {
        let folder = folder();
        let disk = Disk::open(&folder, MIB);
        disk.put(&samples(0..3, LEN));
        let path = blob(&folder, 0);
        truncate(&path, PAGE + 8 * KIB);
        change(&disk);
        assert_damaged(&disk, (1, LEN));
        assert_eq!(fs::metadata(path).unwrap().len() as usize, PAGE + 8 * KIB);
    }
}

#[test]
fn a_cut_blob_stays_damaged_takes_no_page_and_goes_with_its_last() {
    let folder = folder();
    let (disk, old, new) = (Disk::open(&folder, MIB), samples(0..3, LEN), samples(3..7, LEN));
    disk.put(&old);
    let path = blob(&folder, 0);
    truncate(&path, PAGE);
    assert_damaged(&disk, old[1]);
    truncate(&path, 4 * PAGE);
    assert_damaged(&disk, old[1]);

    disk.remove(&old[..1]);
    disk.put(&new);
    disk.remove(&old);
    disk.assert_holds(&new);
    assert!(!path.exists());
    disk.close();
    Disk::open(&folder, MIB).assert_holds(&new);
}

#[test]
fn a_removal_from_a_cut_blob_lasts() {
    let folder = folder();
    let disk = Disk::open(&folder, MIB);
    disk.put(&samples(0..3, LEN));
    let _loan = disk.try_borrow((0, LEN)).unwrap();
    truncate(&blob(&folder, 0), 2 * PAGE);
    disk.remove(&[(0, LEN)]);
    disk.close();
    Disk::open(&folder, MIB).assert_holds(&[(1, LEN)]);
}
