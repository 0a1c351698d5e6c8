//! Holds the workspace to the table of crates in `docs/architecture.md`. Tests may import anything.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde_json::Value;

const ARCHITECTURE: &str = include_str!("../../docs/architecture.md");

/// Each crate's folder, with the folders of the crates that it imports.
type Imports = BTreeMap<String, Vec<String>>;

/// What the crates outside `tests` import, and every target with its crate's folder.
fn workspace() -> (Imports, Vec<(String, Value)>) {
    let output = crate::cargo()
        .args(["metadata", "--offline", "--no-deps", "--format-version=1"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let root = metadata["workspace_root"].as_str().unwrap();
    let relative = |path: &Path| path.strip_prefix(root).unwrap().display().to_string();

    let (mut imports, mut targets) = (Imports::new(), Vec::new());
    for package in metadata["packages"].as_array().unwrap() {
        let manifest = Path::new(package["manifest_path"].as_str().unwrap());
        let (folder, list) = (relative(manifest.parent().unwrap()), |key| package[key].as_array());
        let used = list("dependencies").unwrap().iter().filter(|it| it["kind"] != "dev");
        let used = used.filter_map(|it| Some(relative(Path::new(it["path"].as_str()?))));
        targets.extend(list("targets").unwrap().iter().map(|it| (folder.clone(), it.clone())));
        if !folder.starts_with("tests") {
            imports.insert(folder, used.collect());
        }
    }
    (imports, targets)
}

/// The row that names a folder, or else the one that has its parent's `*`.
fn row_of(folder: &str) -> Option<usize> {
    let section = ARCHITECTURE.split("\n## ").find(|it| it.starts_with("Crates\n"))?;
    let rows = section.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
    let find = |name: &str| rows.clone().position(|row| row.split('`').any(|it| it == name));
    find(folder).or_else(|| find(&format!("{}/*", folder.split_once('/')?.0)))
}

/// The crates that `folder` imports, and those that they do.
fn reached<'a>(imports: &'a Imports, folder: &str) -> BTreeSet<&'a str> {
    let direct = imports.get(folder).into_iter().flatten();
    direct.flat_map(|it| reached(imports, it).into_iter().chain([it.as_str()])).collect()
}

fn breaches(imports: &Imports) -> Vec<String> {
    let mut found = Vec::new();
    for (folder, used) in imports {
        let Some(row) = row_of(folder) else {
            found.push(format!("{folder} is in no row"));
            continue;
        };
        let against = used.iter().filter(|it| row_of(it).is_none_or(|theirs| theirs >= row));
        found.extend(against.map(|it| format!("{folder} imports {it}, which is not above it")));
        let only_stores = folder.starts_with("backends/") || folder.starts_with("plugins/");
        if only_stores && reached(imports, folder).contains("core/manager") {
            found.push(format!("{folder} reaches the manager"));
        }
    }
    found
}

#[test]
fn a_crate_imports_only_rows_above_it_and_no_backend_or_plugin_the_manager() {
    let (imports, _) = workspace();
    assert!(reached(&imports, "kvrack").contains("core/abi"), "{imports:?}");
    assert_eq!(breaches(&imports), [""; 0]);
}

#[test]
fn each_kind_of_breach_is_noticed() {
    let imports = [
        ("backends/cpu", "backends/mock"),
        ("backends/s3", "core/server"),
        ("core/manager", "backends/disk"),
        ("core/new", "core/backend"),
        ("core/server", "core/manager"),
    ];
    assert_eq!(
        breaches(&imports.map(|(folder, used)| (folder.into(), vec![used.into()])).into()),
        [
            "backends/cpu imports backends/mock, which is not above it",
            "backends/s3 reaches the manager",
            "core/manager imports backends/disk, which is not above it",
            "core/new is in no row",
        ]
    );
}

/// The command's own folder is searched for plugins, and every library is built into it.
#[test]
fn only_a_plugin_is_named_like_one() {
    let (_, targets) = workspace();
    for (folder, target) in targets.iter().filter(|(_, it)| it["kind"][0] == "cdylib") {
        let is_named_so = target["name"].as_str().unwrap().starts_with("kvrack_");
        assert_eq!(is_named_so, folder.starts_with("plugins/"), "{folder}");
    }
}
