//! Options, ownership, and care for what else is in a folder.

use std::{fs, os::unix::fs::PermissionsExt};

use kvrack_backend::{ErrorKind, Factory, Settings, Storage};
use kvrack_disk::DiskFactory;
use serde_json::{Value, json};

use crate::rig::{Disk, MIB, assert_says, file, folder, samples, usage};

#[test]
fn describing_shows_the_defaults_and_creates_nothing() {
    let folder = folder();
    let path = folder.path().join("new");
    let description =
        DiskFactory.describe(&Settings::new("t", None, json!({"path": path}))).unwrap();
    assert_eq!(description.storage, Storage::Persistent);
    let expected = json!({"path": path, "direct": "auto", "io": "auto"});
    assert_eq!(Value::from(description.options), expected);
    assert!(!path.exists());
}

#[test]
fn a_mistake_names_the_key_and_the_fix() {
    let many: Vec<_> = (0..65).map(|number| number.to_string()).collect();
    for (capacity, options, message) in [
        (MIB, json!({}), "options.path: missing"),
        (MIB, json!({"path": []}), "options.path: missing"),
        (MIB, json!({"paths": "a"}), "did you mean \"path\""),
        (MIB, json!({"path": ["a", "a"]}), "listed twice"),
        (MIB, json!({"path": many}), "limit of 64"),
        (MIB, json!({"path": "a", "io": "urign"}), "did you mean \"uring\""),
        (MIB, json!({"path": "a", "direct": "maybe"}), "options.direct"),
        (4096, json!({"path": "a"}), "give at least 69KiB"),
    ] {
        let settings = Settings::new("t", Some(capacity as u64), options);
        let error = DiskFactory.describe(&settings).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_says(&error, &[message]);
    }
}

#[test]
fn a_folder_that_cannot_be_written_is_a_mistake_in_the_config() {
    let folder = folder();
    let blocker = folder.path().join("a file");
    fs::write(&blocker, "mine").unwrap();
    for path in [blocker.join("below"), blocker.clone()] {
        let error = Disk::refusal(json!({"path": path}));
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_says(&error, &["a file", "set options.path to a writable folder"]);
    }
    assert_eq!(fs::read(blocker).unwrap(), b"mine");
}

#[test]
fn a_second_owner_is_refused_and_told_of_the_first() {
    let folder = folder();
    let first = Disk::open(&folder, MIB);
    first.put(&[(1, 10)]);
    let error = Disk::refusal(json!({"path": folder.path()}));
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_says(&error, &[&format!("in use by process {}, tier \"nvme\";", std::process::id())]);

    // Closing is enough, although the first backend lives on.
    let _handle = first.backend.clone();
    first.close();
    Disk::open(&folder, MIB).assert_holds(&[(1, 10)]);
}

#[test]
fn files_and_folders_are_the_owners_alone() {
    let folder = folder();
    let (outer, inner) = (folder.path().join("outer"), folder.path().join("outer/inner"));
    Disk::open(&inner, MIB).close();
    let paths = [file(&inner, "table"), file(&inner, "data"), inner, outer];
    let modes = paths.map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes, [0o600, 0o600, 0o700, 0o700]);
}

#[test]
fn other_files_are_left_alone() {
    let folder = folder();
    let names = ["data", "kvrack.table", "kvrack-notes.data", "kvrack-0123456789abcdef.data.bak"];
    let paths = names.map(|name| folder.path().join(name));
    paths.iter().for_each(|path| fs::write(path, "mine").unwrap());
    let disk = Disk::open(&folder, MIB);
    disk.put(&[(1, 10)]);
    disk.close();
    assert!(paths.iter().all(|path| fs::read(path).unwrap() == b"mine"));
}

#[test]
fn a_link_in_the_place_of_a_file_is_not_followed() {
    let folder = folder();
    Disk::open(&folder, MIB).close();
    let (data, mine) = (file(&folder, "data"), folder.path().join("mine"));
    fs::write(&mine, "mine").unwrap();
    fs::remove_file(&data).unwrap();
    std::os::unix::fs::symlink(&mine, data).unwrap();
    assert_eq!(Disk::refusal(json!({"path": folder.path()})).kind(), ErrorKind::Config);
    assert_eq!(fs::read(mine).unwrap(), b"mine");
}

#[test]
fn chunks_spread_evenly_and_outlast_a_change_of_the_list() {
    let folder = folder();
    let [a, b, c] = ["a", "b", "c"].map(|name| folder.path().join(name));
    let disk = Disk::open_with(json!({"path": [a, b]}), 64 * MIB).unwrap();
    let (records, id) = (samples(0..8, MIB), disk.backend.info().store_id);
    disk.put(&records);
    disk.close();
    assert_eq!([usage(&a) / MIB, usage(&b) / MIB], [4, 4]);

    let disk = Disk::open_with(json!({"path": [c, b, a]}), 64 * MIB).unwrap();
    assert!(id.is_some() && disk.backend.info().store_id == id);
    disk.assert_holds(&records);
}

#[test]
fn the_folder_of_a_drive_that_is_not_mounted_is_not_made_on_the_root_file_system() {
    let mounted = tempfile::tempdir_in("/dev/shm").unwrap();
    let disk = Disk::open(&mounted, MIB);
    disk.put(&[(1, 10)]);
    disk.close();

    let absent = format!("/kvrack-test-{}/kv", std::process::id());
    let added = mounted.path().join("added");
    let disk = Disk::open_with(json!({"path": [absent, mounted.path(), added]}), MIB).unwrap();
    assert!(disk.notices().contains(&format!("{absent}: its drive does not seem to be mounted")));
    assert_eq!(disk.backend.metrics(), [("failed_folders".to_owned(), 1.0)]);
    assert!(!fs::exists(absent).unwrap() && added.is_dir());
    disk.assert_holds(&[(1, 10)]);
}

#[test]
fn two_stores_are_never_mixed() {
    let (a, b) = (folder(), folder());
    [&a, &b].into_iter().for_each(|folder| Disk::open(folder, MIB).close());
    assert_says(&Disk::refusal(json!({"path": [a.path(), b.path()]})), &["different stores"]);

    let table = file(&b, "table");
    fs::copy(&table, a.path().join(table.file_name().unwrap())).unwrap();
    assert_says(&Disk::refusal(json!({"path": a.path()})), &["several stores"]);
}
