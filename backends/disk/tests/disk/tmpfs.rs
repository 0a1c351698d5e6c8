//! A folder on tmpfs is RAM, however large the mount says it is.

use kvrack_backend::ErrorKind;
use serde_json::json;

use crate::rig::{Disk, MIB, assert_says, folder};

const PAST_ANY_MEMORY: usize = 1 << 50;

#[test]
fn a_capacity_above_the_memory_is_refused_on_tmpfs_alone() {
    let in_ram = tempfile::tempdir_in("/dev/shm").unwrap();
    let says = ["is on tmpfs", "lower the capacity"];
    let error = Disk::open_with(json!({"path": in_ram.path()}), PAST_ANY_MEMORY).err().unwrap();
    assert_says(&error, &says);
    assert_eq!((error.kind(), in_ram.path().read_dir().unwrap().count()), (ErrorKind::Config, 0));

    let disk = Disk::open(&in_ram, MIB);
    assert_says(&disk.resize(PAST_ANY_MEMORY).unwrap_err(), &says);
    disk.resize(2 * MIB).unwrap();
    Disk::open(folder().path(), PAST_ANY_MEMORY);
}
