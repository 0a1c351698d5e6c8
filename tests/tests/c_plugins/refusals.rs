//! Libraries that would work, and are refused all the same.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use kvrack_loader::Plugin;
use kvrack_tests::c;
use tempfile::tempdir;

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_file_or_a_folder_on_the_way_that_all_can_write_is_refused_unless_it_is_sticky() {
    let root = tempdir().unwrap();
    let [above, folder, links] = ["above", "above/plugins", "links"].map(|it| root.path().join(it));
    fs::create_dir_all(&folder).unwrap();
    fs::create_dir(&links).unwrap();
    let (library, link) = (c::backend(&folder, "NO_EXTENSION"), links.join("link.so"));
    symlink(&library, &link).unwrap();

    for place in [&library, &folder, &above, &links] {
        chmod(place, 0o757);
        let error = Plugin::load(&link).unwrap_err().to_string();
        let problem = format!("every user can write to {},", place.display());
        assert!(error.contains(&problem) && error.contains("chmod o-w"), "{error}");
        chmod(place, 0o1757);
        assert_eq!(Plugin::load(&link).is_ok(), place.is_dir(), "{place:?}");
        chmod(place, 0o775);
        Plugin::load(&link).unwrap();
    }
}

#[test]
fn a_layout_that_a_library_exports_is_checked() {
    let folder = tempdir().unwrap();
    let error = Plugin::load(&c::backend(folder.path(), "BAD_LAYOUT")).unwrap_err().to_string();
    assert!(error.contains("another layout") && error.lines().count() == 1, "{error}");
}
