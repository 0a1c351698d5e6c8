//! Builds plugins in C into a test's own folder. Each function panics if the build fails.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Runs `make` on a copy of `examples/plugin-c` that has only the header with it, and gives the
/// copy's folder.
pub fn example(folder: &Path) -> PathBuf {
    let files =
        ["Makefile", "example.c", "kvrack.yaml"].map(|it| format!("examples/plugin-c/{it}"));
    for file in files.iter().map(String::as_str).chain(["core/abi/include/kvrack.h"]) {
        let copy = folder.join(file);
        fs::create_dir_all(copy.with_file_name(""))
            .and_then(|()| fs::copy(Path::new(ROOT).join(file), &copy))
            .unwrap_or_else(|error| panic!("cannot copy {file}: {error}"));
    }
    let example = folder.join("examples/plugin-c");
    run(Command::new("make").current_dir(&example));
    example
}

/// `tests/c/backend.c`, with one of the quirks that it lists.
pub fn backend(folder: &Path, quirk: &str) -> PathBuf {
    build(folder, "backend", &[&format!("-DQUIRK={quirk}"), &format!("-DIS_{quirk}")])
}

/// `tests/c/listener.c`.
pub fn listener(folder: &Path) -> PathBuf {
    build(folder, "listener", &[])
}

/// With the kept header of interface 1.0, as a plugin that has not been rebuilt since.
fn build(folder: &Path, name: &str, flags: &[&str]) -> PathBuf {
    let library = folder.join(format!("lib{name}.so"));
    run(Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .current_dir(Path::new(ROOT).join("tests/c"))
        .args(["-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Iv1.0", &format!("{name}.c")])
        .args(flags)
        .arg("-o")
        .arg(&library));
    library
}

/// A warning counts as a failure.
fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("warning:"), "{command:?}:\n{log}");
}
