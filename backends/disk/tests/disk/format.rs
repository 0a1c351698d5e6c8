//! A store of a newer or unknown version is left alone.

use std::fs;

use kvrack_backend::ErrorKind;
use serde_json::json;
use tempfile::TempDir;

use crate::rig::{Disk, MIB, assert_says, file, folder, overwrite};

fn written() -> TempDir {
    let folder = folder();
    let disk = Disk::open(&folder, MIB);
    disk.put(&[(1, 5000)]);
    disk.close();
    folder
}

#[test]
fn a_newer_version_is_refused_and_left_intact() {
    let (newer, empty) = (written(), folder());
    overwrite(&file(&newer, "table"), 8, &2_u32.to_le_bytes());
    let contents = || ["table", "data"].map(|kind| fs::read(file(&newer, kind)).unwrap());
    let before = contents();

    let error = Disk::refusal(json!({"path": [empty.path(), newer.path()]}));
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    assert_says(&error, &["format version 2", "upgrade kvrack"]);
    assert!(contents() == before);
    assert_eq!(fs::read_dir(&empty).unwrap().count(), 0);
}

#[test]
fn a_table_whose_version_cannot_be_read_is_refused_before_anything_is_written() {
    let (unreadable, empty) = (written(), folder());
    let table = file(&unreadable, "table");
    fs::remove_file(&table).unwrap();
    fs::create_dir(&table).unwrap();
    assert_says(&Disk::refusal(json!({"path": [empty.path(), unreadable.path()]})), &[".table"]);
    assert_eq!(fs::read_dir(&empty).unwrap().count(), 0);
}
