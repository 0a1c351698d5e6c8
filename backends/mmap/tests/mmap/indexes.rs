//! Whatever is wrong with the index, the blobs decide.

use std::fs;

use seccompiler::SeccompCmpOp;

use crate::{
    rig::{Disk, MIB, file, folder},
    seccomp::refusing,
    subject::index,
};

#[test]
fn a_flipped_bit_in_the_version_loses_nothing() {
    let folder = folder();
    Disk::open(&folder, MIB).put(&[(1, 10)]);
    for version in [0, 3, 5, 9] {
        let mut damaged = index(&folder);
        damaged["version"] = version.into();
        fs::write(file(&folder, "json"), damaged.to_string()).unwrap();
        let disk = Disk::open(&folder, MIB);
        disk.assert_lost(0, &format!("as it was damaged (it names version {version})"));
        disk.assert_holds(&[(1, 10)]);
        assert_eq!(index(&folder)["version"], 1);
    }
}

#[test]
fn an_index_that_cannot_be_read_loses_nothing() {
    let folder = folder();
    Disk::open(&folder, MIB).put(&[(1, 10)]);
    // Blobs are read with another call, and the runtime's own reads are of 8 bytes.
    refusing(libc::SYS_read, Some((2, SeccompCmpOp::Gt, 8)), libc::EIO, || {
        let disk = Disk::open(&folder, MIB);
        disk.assert_lost(0, "as it was unreadable");
        disk.assert_holds(&[(1, 10)]);
    });
}
