//! Holds `docs/testing.md` to the tests that exist.

use std::{collections::HashSet, fs, path::Path};

const TESTING: &str = include_str!("../../docs/testing.md");

/// The names in the last column of each table that is headed "Tests".
fn named(page: &str) -> Vec<&str> {
    let is_of_tests =
        |table: &&str| table.lines().next().is_some_and(|it| it.ends_with("| Tests |"));
    let rows = page.split("\n\n").filter(is_of_tests).flat_map(str::lines);
    let cells = rows.filter_map(|row| row.rsplit('|').nth(1));
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
}

/// Adds the functions under `folder` that cargo or pytest takes for tests.
fn collect(folder: &Path, tests: &mut HashSet<String>) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if entry.file_type().unwrap().is_dir() && name != "target" && !name.starts_with('.') {
            collect(&path, tests);
        } else if name.ends_with(".rs") || name.ends_with(".py") {
            let mut is_marked = false;
            for line in fs::read_to_string(path).unwrap().lines().map(str::trim) {
                // The function of a test that is run on each kind of store has `tokio::main`.
                let marks = ["#[test]", "#[tokio::test", "#[tokio::main", "def test_"];
                is_marked |= marks.iter().any(|it| line.starts_with(it));
                let function = line.split_once("fn ").or(line.split_once("def "));
                if let Some((_, rest)) = function.filter(|_| is_marked) {
                    tests.extend(rest.split('(').next().map(str::to_owned));
                    is_marked = false;
                }
            }
        }
    }
}

#[test]
fn every_test_that_the_manual_names_exists() {
    let (mut tests, mut named) = (HashSet::new(), named(TESTING));
    collect(&Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), &mut tests);
    assert!(named.contains(&"every_test_that_the_manual_names_exists"), "{named:?}");
    named.retain(|name| !tests.contains(*name));
    assert_eq!(named, [""; 0]);
}
