//! Whose folder it is, and what is left alone in it.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process,
};

use kvrack_backend::{ErrorKind, Factory, Settings, Storage};
use serde_json::json;

use crate::{
    rig::{Disk, MIB, assert_says, file, folder},
    subject::{blob, factory},
};

fn contents(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[track_caller]
fn assert_refused_untouched(folder: &Path, kind: ErrorKind, says: &str) {
    let before = contents(folder);
    let error = Disk::refusal(json!({"path": folder}));
    assert_says(&error, &["options.path", says]);
    assert_eq!(error.kind(), kind);
    assert!(contents(folder) == before);
}

#[test]
fn a_second_owner_is_told_of_the_first() {
    let folder = folder();
    let first = Disk::open(&folder, MIB);
    let owner = format!("in use by process {}, tier \"nvme\"", process::id());
    assert_refused_untouched(folder.path(), ErrorKind::Config, &owner);
    first.close();
    Disk::open(&folder, MIB);
}

#[test]
fn files_are_the_owners_alone() {
    let parent = folder();
    let path = parent.path().join("new");
    Disk::open(&path, MIB).put(&[(1, 10)]);
    let mode = |path: &PathBuf| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&path), 0o700);
    assert_eq!(Vec::from_iter(contents(&path).keys().map(mode)), [0o600; 2]);
}

#[test]
fn the_files_of_others_are_left_alone() {
    let folder = folder();
    for name in ["index.json", "0.blob", "kvrack-notes.json", "kvrack-0123456789abcdef.v1.01.blob"]
    {
        fs::write(folder.path().join(name), name).unwrap();
    }
    let (before, disk) = (contents(&folder), Disk::open(&folder, MIB));
    disk.put(&[(1, 10)]);
    disk.remove(&[(1, 10)]);
    disk.close();
    let mut after = contents(&folder);
    after.retain(|path, _| !path.to_str().unwrap().ends_with(".index.json"));
    assert_eq!(after, before);
}

#[test]
fn a_link_in_place_of_a_blob_is_not_followed() {
    let folder = folder();
    Disk::open(&folder, MIB).put(&[(1, 10)]);
    let (link, target) = (blob(&folder, 0), folder.path().join("precious"));
    fs::write(&target, [1; 8192]).unwrap();
    fs::remove_file(&link).unwrap();
    symlink(&target, &link).unwrap();
    assert_refused_untouched(folder.path(), ErrorKind::Config, "0.blob");
}

#[test]
fn the_folder_of_a_disk_tier_is_refused() {
    let folder = folder();
    fs::write(folder.path().join("kvrack-0123456789abcdef.table"), "KVRACKTB").unwrap();
    assert_refused_untouched(folder.path(), ErrorKind::Config, "the store of a disk tier");
}

#[test]
fn a_newer_blob_is_refused_whatever_the_index_says() {
    let folder = folder();
    Disk::open(&folder, MIB).put(&[(1, 10)]);
    let (index, blob) = (file(&folder, "json"), blob(&folder, 0));
    fs::rename(&blob, blob.to_str().unwrap().replace(".v1.0.", ".v3.any.")).unwrap();
    assert_refused_untouched(folder.path(), ErrorKind::Incompatible, "format version 3");
    fs::write(&index, r#"{"version": 3, "all else": "differs"}"#).unwrap();
    assert_refused_untouched(folder.path(), ErrorKind::Incompatible, "format version 3");
    fs::remove_file(index).unwrap();
    assert_refused_untouched(folder.path(), ErrorKind::Incompatible, "format version 3");
}

#[test]
fn the_path_decides_the_storage_and_mistakes_name_their_key() {
    let describe = |capacity, options| factory().describe(&Settings::new("t", capacity, options));
    assert_eq!(describe(None, json!({})).unwrap().storage, Storage::Memory);
    assert_eq!(describe(None, json!({"path": "x"})).unwrap().storage, Storage::Persistent);
    for (capacity, options, says) in [
        (None, json!({"blob_size": "4KiB"}), "options.blob_size: must be from 8KiB"),
        (None, json!({"pth": "x"}), "pth"),
        (Some(4096), json!({}), "give at least 74KiB"),
    ] {
        assert_says(&describe(capacity, options).unwrap_err(), &[says]);
    }
}
