//! The log's file: it gets only whole lines, and follows its path through a rotation.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, Write},
    mem,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{OFlags, fcntl_setfl};

const OWNER_ONLY: u32 = 0o600;
/// The most that a pipe takes without mixing in another writer's bytes.
const PIPE_BUF: usize = 4096;
const FILE_WRITE: usize = 64 << 10;

pub(super) struct LogFile {
    path: PathBuf,
    file: File,
    opened: Metadata,
    /// Whether the path names another file now, which could not be opened.
    is_stranded: bool,
}

impl LogFile {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        // Otherwise a FIFO with no reader would hold up the start.
        let no_wait = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
        let mut options = File::options();
        let file =
            options.append(true).create(true).mode(OWNER_ONLY).custom_flags(no_wait).open(path)?;
        fcntl_setfl(&file, OFlags::APPEND)?;
        let opened = file.metadata()?;
        // What stands behind a link such as /dev/stdout is not the audit's own.
        if opened.is_file()
            && opened.mode() & 0o777 != OWNER_ONLY
            && !path.is_symlink()
            && let Err(error) = file.set_permissions(Permissions::from_mode(OWNER_ONLY))
        {
            tracing::warn!("others may read the audit {path:?}: {error}; run `chmod 600` on it");
        }
        Ok(Self { path: path.into(), file, opened, is_stranded: false })
    }

    /// The most bytes for one [`append`](Self::append).
    pub(super) fn stride(&self) -> usize {
        if self.opened.is_file() { FILE_WRITE } else { PIPE_BUF }
    }

    /// Opens the path again if it names another file now, or none. Until that works, a file that
    /// was only renamed still serves.
    pub(super) fn follow(&mut self) -> io::Result<()> {
        let identity = |file: &Metadata| (file.dev(), file.ino());
        if fs::metadata(&self.path).is_ok_and(|now| identity(&now) == identity(&self.opened)) {
            return Ok(());
        }
        match Self::open(&self.path) {
            Ok(new) => *self = new,
            Err(error) if self.file.metadata()?.nlink() == 0 => return Err(error),
            Err(error) if !mem::replace(&mut self.is_stranded, true) => tracing::warn!(
                "the audit {:?} cannot be opened again: {error}; its lines go to the renamed file \
                 until this user can write to the path",
                self.path
            ),
            Err(_) => {}
        }
        Ok(())
    }

    /// Appends all of `lines`, or none.
    pub(super) fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        if !self.opened.is_file() {
            return self.file.write_all(lines);
        }
        // The lock keeps other tiers and processes from appending behind a torn line. A file
        // system without locks still gets its lines.
        let _ = self.file.lock();
        let outcome = self.file.metadata().and_then(|before| {
            self.file.write_all(lines).inspect_err(|_| self.cut_to(before.len()))
        });
        let _ = self.file.unlock();
        outcome
    }

    /// A file that has been emptied in the meantime must not grow again.
    fn cut_to(&self, len: u64) {
        if self.file.metadata().is_ok_and(|now| now.len() > len) {
            let _ = self.file.set_len(len);
        }
    }
}
