//! What the server and its clients both ask of a socket's path.

use std::{fmt::Display, fs, io, os::unix::fs::MetadataExt, path::Path};

use kvrack_backend::{Error, Result};
use kvrack_manager::config::default_socket;
use rustix::process::geteuid;

const MAX_PATH: usize = 107;

/// Whether a failure to connect means that nothing listens.
pub(crate) fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

/// What both sides refuse before they use a path.
pub(crate) fn check_path(path: &Path) -> Result<()> {
    let len = path.as_os_str().len();
    if len > MAX_PATH {
        let why = format!("it has {len} bytes, and a socket's path can have at most {MAX_PATH}");
        return Err(unusable(path, why));
    }
    // Anyone can make that folder in /tmp, and would then be sent every prompt's KV.
    let folder = path.parent().filter(|_| path == default_socket());
    match folder.and_then(|folder| fs::symlink_metadata(folder).ok()) {
        Some(found) if found.uid() != geteuid().as_raw() => {
            Err(unusable(path, format!("its folder belongs to another user ({})", found.uid())))
        }
        _ => Ok(()),
    }
}

pub(crate) fn unusable(path: &Path, why: impl Display) -> Error {
    Error::config(format!("{}: {why}; choose another server.socket", path.display()))
}
