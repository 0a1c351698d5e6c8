//! What the fuzz targets share. Each feeds a parser the way that real input reaches it.

pub mod store;

use std::{fs, path::Path};

use kvrack::Config;
use serde_json::json;

/// Where to write, how many bytes, and the number that gives them.
pub type Edit = (u16, u8, u64);

/// Overwrites parts of `bytes`. A binary format is fuzzed by editing a real sample and then
/// mending its checksums, which no fuzzer would get past.
pub fn edit(bytes: &mut [u8], edits: &[Edit]) {
    for &(at, width, value) in edits {
        let at = usize::from(at) % bytes.len();
        let new = value.to_le_bytes().into_iter().take(1 << (width % 4));
        bytes[at..].iter_mut().zip(new).for_each(|(old, new)| *old = new);
    }
}

/// Runs `work` on a runtime of its own, so that no task outlives an input.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// One `mock` tier, with the socket and the state in `folder`.
pub fn config(folder: &Path) -> Config {
    let tiers = json!([{"type": "mock", "capacity": "1MiB", "timeout": "1s"}]);
    let (server, pool) = (json!({"socket": folder.join("kv.sock")}), json!({"staging": "1MiB"}));
    Config::from_value(json!({"state_dir": folder, "server": server, "pool": pool, "tiers": tiers}))
        .unwrap()
}

/// Runs the command on a file with these bytes. It must succeed, or call the file a mistake.
pub fn command(line: &str, input: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let status = kvrack::cli::main(line.split(' ').chain(file.path().to_str()));
    assert!(matches!(status, 0 | 2), "the exit status is {status}");
}
