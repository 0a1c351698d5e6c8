//! Carries a write budget's credit over a restart, in `state_dir`. All of this blocks.
//!
//! A start empties the file before it spends anything, and only a clean close fills it again. So a
//! crash loses credit and never gains any, and a running manager has no file to keep up to date.

use std::{
    fs::{File, OpenOptions},
    io::{self, ErrorKind::AlreadyExists, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use kvrack_policy::Credit;
use serde::{Deserialize, Serialize};

use crate::marks::{create_folder, hash_of};

const MAX_FILE_BYTES: u64 = 4096;

#[derive(Serialize, Deserialize)]
struct Left {
    credit_bytes: u64,
    /// In seconds since 1970.
    closed_at: u64,
}

/// The file for one store.
pub(crate) fn path_of(state_dir: &Path, store: &str) -> PathBuf {
    state_dir.join(format!("budget-{}.json", hash_of(store)))
}

/// The credit that a tier starts with. If the file cannot be emptied, that is none.
pub(crate) fn claim(path: &Path, bytes_a_day: u64) -> Credit {
    try_claim(path, bytes_a_day).unwrap_or_else(|error| {
        warn(path, &error);
        Credit::resumed(bytes_a_day, 0, Duration::ZERO)
    })
}

/// Leaves the credit for the next start.
pub(crate) fn leave(path: &Path, credit_bytes: u64) {
    // Rounded up, so that no second is earned twice.
    let left = Left { credit_bytes, closed_at: since_1970().as_secs() + 1 };
    let written = options().open(path).and_then(|file| {
        locked(&file, || {
            file.set_len(0)?;
            (&file).write_all(&serde_json::to_vec(&left)?)
        })
    });
    written.unwrap_or_else(|error| warn(path, &error));
}

fn try_claim(path: &Path, bytes_a_day: u64) -> io::Result<Credit> {
    let folder = path.parent().unwrap_or(Path::new("."));
    create_folder(folder)?;
    match options().create_new(true).open(path) {
        Err(error) if error.kind() == AlreadyExists => {}
        created => {
            created?.sync_all()?;
            return File::open(folder)?.sync_all().map(|()| Credit::first(bytes_a_day));
        }
    }
    let (file, mut text) = (options().open(path)?, Vec::new());
    locked(&file, || {
        (&file).take(MAX_FILE_BYTES).read_to_end(&mut text)?;
        file.set_len(0)?;
        file.sync_all()
    })?;
    Ok(match serde_json::from_slice(&text) {
        Ok(Left { credit_bytes, closed_at }) => {
            let pause = since_1970().saturating_sub(Duration::from_secs(closed_at));
            Credit::resumed(bytes_a_day, credit_bytes, pause)
        }
        Err(_) => Credit::resumed(bytes_a_day, 0, Duration::ZERO),
    })
}

/// Two managers on one host use the same file if they share a store.
fn locked(file: &File, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    file.lock()?;
    // A child that was forked meanwhile would keep the lock.
    change().and(file.unlock())
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn warn(path: &Path, error: &io::Error) {
    tracing::warn!(
        "{}: {error}; set state_dir to a writable folder, or a write_budget starts with no credit",
        path.display()
    );
}
