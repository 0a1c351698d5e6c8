//! Version 1 of the format keeps opening, and a newer one is left alone.

use std::fs;

use kvrack_backend::ErrorKind;
use serde_json::json;
use tempfile::TempDir;

use crate::rig::{Disk, MIB, assert_says, file, folder, overwrite};

/// A store that version 1 wrote. These bytes must never change.
fn version_1() -> TempDir {
    let folder = folder();
    let write = |kind: &str, bytes: &[u8]| {
        fs::write(folder.path().join(format!("kvrack-0123456789abcdef.{kind}")), bytes).unwrap();
    };
    write("table", include_bytes!("v1/table"));
    write("data", include_bytes!("v1/data"));
    folder
}

#[test]
fn a_store_of_version_1_opens() {
    let folder = version_1();
    let disk = Disk::open(&folder, MIB);
    assert_eq!(disk.backend.info().store_id.as_deref(), Some("0123456789abcdef"));
    assert!(!disk.notices().contains("damaged"));
    disk.assert_holds(&[(1, 1), (3, 5000)]);
}

#[test]
fn a_newer_version_is_refused_and_left_intact() {
    let (newer, empty) = (version_1(), folder());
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
    let (unreadable, empty) = (version_1(), folder());
    let table = file(&unreadable, "table");
    fs::remove_file(&table).unwrap();
    fs::create_dir(&table).unwrap();
    assert_says(&Disk::refusal(json!({"path": [empty.path(), unreadable.path()]})), &[".table"]);
    assert_eq!(fs::read_dir(&empty).unwrap().count(), 0);
}
