//! Owning a folder, whatever the format of the store in it.

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, ErrorKind, Result};
use rustix::{
    fs::{Mode, OFlags},
    rand::{GetRandomFlags, getrandom},
};

/// A folder that no one else owns until this is dropped.
pub struct LockedFolder {
    path: PathBuf,
    /// The lock is on the folder itself, where deleting files cannot undo it.
    handle: File,
}

impl LockedFolder {
    /// Creates the folder if need be, and locks it. `owner` names whoever has it already.
    pub fn lock(path: &Path, owner: fn(&Self) -> Option<String>) -> Result<Self> {
        let handle = create_folder(path).map_err(|error| unusable(path, error))?;
        let folder = Self { path: path.to_owned(), handle };
        match folder.handle.try_lock() {
            Ok(()) => Ok(folder),
            Err(TryLockError::WouldBlock) => Err(folder.in_use(owner(&folder))),
            Err(TryLockError::Error(error)) => Err(unusable(path, error)),
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The names in it that are text.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let names = fs::read_dir(&self.path)?.map(|it| Ok(it?.file_name().into_string().ok()));
        names.filter_map(Result::transpose).collect()
    }

    /// A file in it. One that is created is the owner's alone. A link is never followed: it would
    /// lead to a file that kvrack did not create.
    pub fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let (flags, mode) = (flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        Ok(rustix::fs::openat(&self.handle, name, flags, mode)?.into())
    }

    /// Makes the names in it survive power loss.
    pub fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    /// Refuses a store whose format is newer than the `known` one.
    pub fn check_version(&self, version: u64, known: u64) -> Result<()> {
        if version <= known {
            return Ok(());
        }
        let message = format!(
            "options.path: {} holds a store of format version {version}, and this kvrack reads \
             version {known}; upgrade kvrack, or choose another folder",
            self.path.display()
        );
        Err(Error::new(ErrorKind::Incompatible, message))
    }

    /// The one of the store ids found here, if any. Several are refused.
    pub fn only_store(&self, ids: &BTreeSet<u64>) -> Result<Option<u64>> {
        if ids.len() > 1 {
            return Err(self.error("holds the kvrack-* files of several stores; keep those of one"));
        }
        Ok(ids.first().copied())
    }

    /// A mistake in the config that concerns this folder.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::config(format!("options.path: {} {problem}", self.path.display()))
    }

    /// The error for a file in it that cannot be used or, with an empty name, for the folder.
    pub fn unusable(&self, name: &str, error: io::Error) -> Error {
        unusable(self.path.join(name).components().as_path(), error)
    }

    pub(crate) fn in_use(&self, owner: Option<String>) -> Error {
        let owner = owner.as_deref().unwrap_or("another process").replace(char::is_control, "");
        self.error(format!("is in use by {owner}; stop that, or choose another folder"))
    }
}

impl AsFd for LockedFolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Drop for LockedFolder {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child shares the descriptor.
        let _ = self.handle.unlock();
    }
}

/// A random id for a new store.
pub fn new_store_id() -> Result<u64> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty()).map_err(io::Error::from)?;
    Ok(u64::from_le_bytes(random))
}

/// The store id in a name that starts with `kvrack-ID`, and the rest of the name.
pub fn split_file_name(name: &str) -> Option<(u64, &str)> {
    let (digits, rest) = name.strip_prefix("kvrack-")?.split_at_checked(16)?;
    let id = u64::from_str_radix(digits, 16).ok()?;
    (digits == format!("{id:016x}")).then_some((id, rest))
}

/// Opens a folder, after creating what is missing of its path so that it survives power loss.
fn create_folder(path: &Path) -> io::Result<File> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    if missing > 0 {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    }
    for parent in path.ancestors().skip(1).take(missing) {
        // A parent may allow writing and not reading.
        File::open(parent).map_or(Ok(()), |parent| parent.sync_all())?;
    }
    Ok(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn unusable(path: &Path, error: io::Error) -> Error {
    Error::config(format!(
        "options.path: cannot use {}: {error}; set options.path to a writable folder",
        path.display()
    ))
}
