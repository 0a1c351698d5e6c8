//! Owning a folder: its lock, and finding or creating the store's two files in it.
//!
//! Both files carry the store's random id in their names. That, and not their content, marks them
//! as kvrack's, so a file that is damaged beyond recognition can still be repaired, and no other
//! file is ever touched.

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs::{self, DirBuilder, File, TryLockError},
    io::{
        self,
        ErrorKind::{NotFound, UnexpectedEof},
    },
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use rustix::fs::{Mode, OFlags};

use crate::format::{self, OWNER_AT, OWNER_LEN, SUPERBLOCK_LEN, VERSION};

const TABLE: &str = "table";
const DATA: &str = "data";

/// A folder that no one else owns until this is dropped.
pub(crate) struct Folder {
    path: PathBuf,
    /// The lock is on the folder itself, where deleting files cannot undo it.
    handle: File,
}

impl Folder {
    /// Creates the folder if need be, and locks it.
    pub(crate) fn lock(path: &Path) -> Result<Self> {
        let handle = create_folder(path).map_err(|error| unusable(path, error))?;
        let folder = Self { path: path.to_owned(), handle };
        match folder.handle.try_lock() {
            Ok(()) => Ok(folder),
            Err(TryLockError::WouldBlock) => Err(folder.in_use()),
            Err(TryLockError::Error(error)) => Err(unusable(path, error)),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The id of the store that is here, if any. A newer format is refused. Nothing is written.
    pub(crate) fn store_id(&self) -> Result<Option<u64>> {
        let ids = self.ids().map_err(|error| unusable(&self.path, error))?;
        for &id in &ids {
            let superblock = match self.peek::<SUPERBLOCK_LEN>(id, 0) {
                Ok(superblock) => superblock,
                Err(error) if matches!(error.kind(), NotFound | UnexpectedEof) => continue,
                // What cannot be read may be of a newer version, which a repair would destroy.
                Err(error) => return Err(unusable(&self.file_path(id, TABLE), error)),
            };
            if let Some(version) = format::version_of(&superblock).filter(|&it| it > VERSION) {
                let message = format!(
                    "options.path: {} holds a store of format version {version}, and this kvrack \
                     reads version {VERSION}; upgrade kvrack, or choose another folder",
                    self.path.display()
                );
                return Err(Error::new(ErrorKind::Incompatible, message));
            }
        }
        if ids.len() > 1 {
            return Err(self.error("holds the kvrack-* files of several stores; keep those of one"));
        }
        Ok(ids.first().copied())
    }

    /// Opens or creates the table and the data file, and signs the table as `tier`'s.
    pub(crate) fn open_files(&self, id: u64, tier: &str) -> Result<(File, File)> {
        let open = |kind| {
            let flags = OFlags::RDWR | OFlags::CREATE;
            self.open(id, kind, flags).map_err(|error| unusable(&self.file_path(id, kind), error))
        };
        let (table, data) = (open(TABLE)?, open(DATA)?);
        self.outwait_writes(&data)?;
        let mut owner = format!("process {}, tier {tier:?}", process::id()).into_bytes();
        owner.resize(OWNER_LEN, 0);
        let signed = table.write_all_at(&owner, OWNER_AT).and_then(|()| self.handle.sync_all());
        signed.map_err(|error| unusable(&self.path, error))?;
        Ok((table, data))
    }

    /// A mistake in the config that concerns this folder.
    pub(crate) fn error(&self, problem: impl Display) -> Error {
        Error::config(format!("options.path: {} {problem}", self.path.display()))
    }

    /// A killed owner's last writes can outlive it. They keep its data file open, and so locked.
    fn outwait_writes(&self, data: &File) -> Result<()> {
        for _ in 0..2000 {
            match data.try_lock() {
                Ok(()) => return Ok(()),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
                Err(TryLockError::Error(error)) => return Err(unusable(&self.path, error)),
            }
        }
        Err(self.in_use())
    }

    fn in_use(&self) -> Error {
        let ids = self.ids().unwrap_or_default();
        let signature = ids.first().and_then(|&id| self.peek::<OWNER_LEN>(id, OWNER_AT).ok());
        let owner = signature.map(|it| String::from_utf8_lossy(&it).replace(char::is_control, ""));
        let owner = owner.as_deref().unwrap_or("another process");
        self.error(format!("is in use by {owner}; stop that, or choose another folder"))
    }

    fn ids(&self) -> io::Result<BTreeSet<u64>> {
        let mut ids = BTreeSet::new();
        for entry in fs::read_dir(&self.path)? {
            ids.extend(entry?.file_name().to_str().and_then(id_in_name));
        }
        Ok(ids)
    }

    fn peek<const LEN: usize>(&self, id: u64, offset: u64) -> io::Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        let table = self.open(id, TABLE, OFlags::RDONLY | OFlags::NONBLOCK)?;
        table.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }

    /// A link is never followed: it would lead to a file that kvrack did not create.
    fn open(&self, id: u64, kind: &str, flags: OFlags) -> io::Result<File> {
        let (flags, mode) = (flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        Ok(rustix::fs::openat(&self.handle, file_name(id, kind), flags, mode)?.into())
    }

    fn file_path(&self, id: u64, kind: &str) -> PathBuf {
        self.path.join(file_name(id, kind))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child shares the descriptor.
        let _ = self.handle.unlock();
    }
}

fn file_name(id: u64, kind: &str) -> String {
    format!("kvrack-{id:016x}.{kind}")
}

fn id_in_name(name: &str) -> Option<u64> {
    let id = u64::from_str_radix(name.strip_prefix("kvrack-")?.get(..16)?, 16).ok()?;
    [TABLE, DATA].iter().any(|kind| name == file_name(id, kind)).then_some(id)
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
