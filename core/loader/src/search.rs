//! From a backend's name to the file of its plugin.

use std::{collections::BTreeSet, fs, path::PathBuf};

const PREFIX: &str = "libkvrack_";
const SUFFIX: &str = ".so";

/// `libkvrack_NAME.so` in the first of `dirs` that has it.
///
/// A name with a path separator is never found, so a name cannot reach outside the folders.
pub fn find(name: &str, dirs: &[PathBuf]) -> Option<PathBuf> {
    if name.is_empty() || name.contains(std::path::is_separator) {
        return None;
    }
    let file = format!("{PREFIX}{name}{SUFFIX}");
    dirs.iter().map(|dir| dir.join(&file)).find(|path| path.is_file())
}

/// Every name that [`find`] finds in `dirs`, sorted. No library is opened.
pub fn names(dirs: &[PathBuf]) -> Vec<String> {
    let entries = dirs.iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten();
    let names: BTreeSet<String> = entries
        .filter_map(|entry| {
            let file = entry.file_name();
            Some(file.to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?.to_owned())
        })
        .filter(|name| find(name, dirs).is_some())
        .collect();
    names.into_iter().collect()
}
