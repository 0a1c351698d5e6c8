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
    build(folder, "backend", &["-Iv1.0", &format!("-DQUIRK={quirk}"), &format!("-DIS_{quirk}")])
}

/// `tests/c/listener.c`.
pub fn listener(folder: &Path) -> PathBuf {
    build(folder, "listener", &["-Iv1.0"])
}

/// `tests/c/options.c`.
pub fn options(folder: &Path) -> PathBuf {
    build(folder, "options", &["-Iv1.2", "-pthread"])
}

/// The program `tests/c/older_host.c`, linked with `plugin`.
pub fn older_host(plugin: &Path) -> PathBuf {
    let program = plugin.with_file_name("older_host");
    run(cc().args(["-Iv1.1", "older_host.c"]).arg(plugin).arg("-o").arg(&program));
    program
}

/// `flags` name a kept header, so that it is a plugin that has not been rebuilt since.
fn build(folder: &Path, name: &str, flags: &[&str]) -> PathBuf {
    let library = folder.join(format!("lib{name}.so"));
    run(cc()
        .args(["-shared", "-fPIC", "-fvisibility=hidden", &format!("{name}.c")])
        .args(flags)
        .arg("-o")
        .arg(&library));
    library
}

fn cc() -> Command {
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.current_dir(Path::new(ROOT).join("tests/c")).arg("-Wall");
    cc
}

/// A warning counts as a failure.
fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("warning:"), "{command:?}:\n{log}");
}
