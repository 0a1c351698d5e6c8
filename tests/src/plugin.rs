//! Builds plugins for tests, since `cargo test` builds no `cdylib`.

use std::{
    collections::BTreeMap,
    env,
    path::PathBuf,
    process::Command,
    sync::{Mutex, PoisonError},
};

use serde_json::Value;

/// The shared library of a package of this workspace, such as `kvrack-plugin-disk`.
/// It is built on first use in each process.
///
/// # Panics
///
/// If the package does not build, or is no `cdylib`.
pub fn plugin(package: &str) -> PathBuf {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    built.entry(package.to_owned()).or_insert_with(|| build(package)).clone()
}

/// Cargo, without the variables that it gave this test. Some build scripts watch those, and all
/// that depends on them would be built again.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    let is_ours = |name: &str| {
        ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|it| name.starts_with(it))
    };
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
        cargo.env_remove(name);
    }
    cargo
}

fn build(package: &str) -> PathBuf {
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    // A package alone has other features than the whole workspace, and would build it all again.
    let selection: &[_] = match env::var_os("KVRACK_TEST_WORKSPACE") {
        Some(_) => &["--workspace", "--all-features", "--all-targets"],
        None => &["--package", package],
    };
    let is_its = |id: &str| id.contains(&format!("#{package}@"));
    let output = cargo()
        .args(["build", "--message-format=json-render-diagnostics", "--profile", profile])
        .args(selection)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap_or_else(|error| panic!("cannot run cargo: {error}"));
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{package} does not build:\n{log}");
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .rev()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["kind"][0] == "cdylib")
        .filter(|message| message["profile"]["test"] == false)
        .filter(|message| message["package_id"].as_str().is_some_and(is_its))
        .find_map(|message| message["filenames"][0].as_str().map(PathBuf::from))
        .unwrap_or_else(|| panic!("{package} is no cdylib"))
}
