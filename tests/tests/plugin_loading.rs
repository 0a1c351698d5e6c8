//! Finding plugins, and what is said of a file that is not one.
#![cfg(test)]

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use kvrack_backend::{ErrorKind, Factory};
use kvrack_loader::{Plugin, find, names};
use tempfile::{TempDir, tempdir};

fn library_from_c(dir: &TempDir, source: &str) -> PathBuf {
    let (file, library) = (dir.path().join("plugin.c"), dir.path().join("libplugin.so"));
    fs::write(&file, source).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &file]).status();
    assert!(built.unwrap().success());
    library
}

/// The message is one line that has the path, the problem and the fix.
fn assert_refused(path: &Path, kind: ErrorKind, problem: &str, fix: &str) {
    let error = Plugin::load(path).unwrap_err();
    let message = error.to_string();
    assert_eq!((error.kind(), message.lines().count()), (kind, 1), "{message}");
    for part in [path.to_str().unwrap(), problem, fix] {
        assert!(message.contains(part), "no {part:?} in: {message}");
    }
}

#[test]
fn a_missing_file_is_refused_even_if_the_system_has_a_library_of_that_name() {
    for path in [&tempdir().unwrap().path().join("libabsent.so"), Path::new("libc.so.6")] {
        assert_refused(path, ErrorKind::Config, "no such file", "check the path");
    }
}

#[test]
fn what_is_no_library_is_refused() {
    let dir = tempdir().unwrap();
    let (empty, text) = (dir.path().join("empty.so"), dir.path().join("text.so"));
    fs::write(&empty, "").unwrap();
    fs::write(&text, "tiers: []\n".repeat(100)).unwrap();
    for path in [&empty, &text, dir.path()] {
        assert_refused(path, ErrorKind::Config, "not a shared library", "name the plugin's .so");
    }
}

#[test]
fn half_a_library_is_refused() {
    let dir = tempdir().unwrap();
    let path = library_from_c(&dir, "int data[4096] = {1};");
    fs::write(&path, &fs::read(&path).unwrap()[..5000]).unwrap();
    assert_refused(&path, ErrorKind::Config, "cut short", "copy or build it again");
}

#[test]
fn a_library_without_the_entry_point_is_refused() {
    let dir = tempdir().unwrap();
    let path = library_from_c(&dir, "int other(void) { return 0; }");
    assert_refused(&path, ErrorKind::Config, "no function `kvrack_plugin`", "export!");
}

#[test]
fn a_missing_dependency_is_found_at_load() {
    let dir = tempdir().unwrap();
    let source = "void *vendor_call(void); void *kvrack_plugin(void) { return vendor_call(); }";
    assert_refused(&library_from_c(&dir, source), ErrorKind::Config, "vendor_call", "install");
}

#[test]
fn a_table_of_another_version_or_with_nothing_in_it_is_refused() {
    for (table, problem, fix) in [
        ("(unsigned[64]){2, 3}", "interface 2.3, and this kvrack has 1.2", "upgrade kvrack"),
        ("(unsigned[64]){0, 9}", "interface 0.9", "a build of the plugin for interface 1"),
        ("(unsigned[64]){1, 0}", "has no `name`", "its author"),
        ("0", "gave no table", "its author"),
    ] {
        let dir = tempdir().unwrap();
        let source = format!("void *t = {table}; void *kvrack_plugin(void) {{ return t; }}");
        assert_refused(&library_from_c(&dir, &source), ErrorKind::Incompatible, problem, fix);
    }
}

#[test]
fn a_built_plugin_is_found_by_its_name() {
    let built = kvrack_tests::plugin("kvrack-plugin-mock");
    let plugin = Plugin::load(&find("mock", &[built.parent().unwrap().into()]).unwrap()).unwrap();
    assert_eq!(plugin.name(), "mock");
    assert_eq!((plugin.version(), plugin.interface()), (env!("CARGO_PKG_VERSION"), (1, 2)));
}

#[test]
fn the_first_folder_wins_and_only_plugin_files_have_names() {
    let root = tempdir().unwrap();
    let dirs = ["absent", "first", "second"].map(|dir| root.path().join(dir));
    fs::create_dir_all(dirs[1].join("libkvrack_folder.so")).unwrap();
    fs::create_dir_all(&dirs[2]).unwrap();
    fs::write(dirs[1].join("libkvrack_b.so"), "").unwrap();
    for file in ["libkvrack_a.so", "libkvrack_b.so", "libkvrack_c.rlib", "libother.so"] {
        fs::write(dirs[2].join(file), "").unwrap();
    }
    assert_eq!(names(&dirs), ["a", "b"]);
    assert_eq!(find("b", &dirs), Some(dirs[1].join("libkvrack_b.so")));
    assert_eq!(find("folder.so/../libkvrack_b", &dirs), None);
}
