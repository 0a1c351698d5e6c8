//! A log's file: it gets only whole lines, and follows its path through a rotation.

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

/// A file that only its owner can read, or a pipe.
pub struct LogFile {
    path: PathBuf,
    file: File,
    opened: Metadata,
    /// Whether the path names another file now, which could not be opened.
    is_stranded: bool,
    /// The bytes of one write, kept for their memory.
    text: Vec<u8>,
}

impl LogFile {
    /// Opens or creates it, to append to. A pipe must have its reader already.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Otherwise a FIFO with no reader would hold up the start.
        let no_wait = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
        let mut options = File::options();
        let file =
            options.append(true).create(true).mode(OWNER_ONLY).custom_flags(no_wait).open(path)?;
        fcntl_setfl(&file, OFlags::APPEND)?;
        let opened = file.metadata()?;
        // What stands behind a link such as /dev/stdout is not the log's own.
        if opened.is_file()
            && opened.mode() & 0o777 != OWNER_ONLY
            && !path.is_symlink()
            && let Err(error) = file.set_permissions(Permissions::from_mode(OWNER_ONLY))
        {
            tracing::warn!("others may read {path:?}: {error}; run `chmod 600` on it");
        }
        Ok(Self { path: path.into(), file, opened, is_stranded: false, text: Vec::new() })
    }

    /// Appends as many of `lines` as suit one write, and says how many. `print` spells one out.
    pub fn write<Line>(
        &mut self,
        lines: &[Line],
        mut print: impl FnMut(&Line, &mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<usize> {
        self.follow()?;
        let (limit, mut count) = (if self.opened.is_file() { FILE_WRITE } else { PIPE_BUF }, 0);
        self.text.clear();
        for line in lines {
            let before = self.text.len();
            print(line, &mut self.text)?;
            if count > 0 && self.text.len() > limit {
                self.text.truncate(before);
                break;
            }
            count += 1;
        }
        self.append().map(|()| count)
    }

    /// Opens the path again if it names another file now, or none. Until that works, a file that
    /// was only renamed still serves.
    fn follow(&mut self) -> io::Result<()> {
        let identity = |file: &Metadata| (file.dev(), file.ino());
        if fs::metadata(&self.path).is_ok_and(|now| identity(&now) == identity(&self.opened)) {
            return Ok(());
        }
        match Self::open(&self.path) {
            Ok(new) => *self = new,
            Err(error) if self.file.metadata()?.nlink() == 0 => return Err(error),
            Err(error) if !mem::replace(&mut self.is_stranded, true) => tracing::warn!(
                "{:?} cannot be opened again: {error}; its lines go to the renamed file until \
                 this user can write to the path",
                self.path
            ),
            Err(_) => {}
        }
        Ok(())
    }

    /// Appends all of the text, or none.
    fn append(&mut self) -> io::Result<()> {
        if !self.opened.is_file() {
            return self.file.write_all(&self.text);
        }
        // The lock keeps other tiers and processes from appending behind a torn line. A file
        // system without locks still gets its lines.
        let _ = self.file.lock();
        let outcome = self.file.metadata().and_then(|before| {
            self.file.write_all(&self.text).inspect_err(|_| self.cut_to(before.len()))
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

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, Mode, fcntl_getfl, mkfifoat};

    use super::*;

    #[test]
    fn a_pipe_needs_a_reader_and_then_waits_for_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pipe");
        mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        assert!(LogFile::open(&path).is_err());
        let _reader = File::options().read(true).write(true).open(&path).unwrap();
        let flags = fcntl_getfl(LogFile::open(&path).unwrap().file).unwrap();
        assert_eq!(flags & (OFlags::NONBLOCK | OFlags::APPEND), OFlags::APPEND);
    }

    #[test]
    fn a_file_that_others_could_read_becomes_the_owners_alone() {
        let old = tempfile::NamedTempFile::new().unwrap();
        old.as_file().set_permissions(Permissions::from_mode(0o644)).unwrap();
        let file = LogFile::open(old.path()).unwrap().file;
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, OWNER_ONLY);
    }
}
