//! Finding or creating the store's two files in a folder.
//!
//! Both files carry the store's random id in their names. That, and not their content, marks them
//! as kvrack's, so a file that is damaged beyond recognition can still be repaired, and no other
//! file is ever touched.

use std::{
    collections::BTreeSet,
    fs::{File, TryLockError},
    io::{
        self,
        ErrorKind::{NotFound, UnexpectedEof},
    },
    os::unix::fs::FileExt,
    process, thread,
    time::Duration,
};

use kvrack_backend::Result;
use rustix::fs::OFlags;

use crate::{
    format::{self, OWNER_AT, OWNER_LEN, SUPERBLOCK_LEN, VERSION},
    locked::{LockedFolder, split_file_name},
};

const TABLE: &str = ".table";
const DATA: &str = ".data";

impl LockedFolder {
    /// The id of the store that is here, if any. A newer format is refused. Nothing is written.
    pub(crate) fn store_id(&self) -> Result<Option<u64>> {
        let ids = self.ids().map_err(|error| self.unusable("", error))?;
        for &id in &ids {
            let superblock = match self.peek::<SUPERBLOCK_LEN>(id, 0) {
                Ok(superblock) => superblock,
                Err(error) if matches!(error.kind(), NotFound | UnexpectedEof) => continue,
                // What cannot be read may be of a newer version, which a repair would destroy.
                Err(error) => return Err(self.unusable(&file_name(id, TABLE), error)),
            };
            let version = format::version_of(&superblock).unwrap_or(VERSION);
            self.check_version(version.into(), VERSION.into())?;
        }
        self.only_store(&ids)
    }

    /// Opens or creates the table and the data file, and signs the table as `tier`'s.
    pub(crate) fn open_files(&self, id: u64, tier: &str) -> Result<(File, File)> {
        let open = |name: String| {
            self.open(&name, OFlags::RDWR | OFlags::CREATE).map_err(|it| self.unusable(&name, it))
        };
        let (table, data) = (open(file_name(id, TABLE))?, open(file_name(id, DATA))?);
        self.outwait_writes(&data)?;
        let mut owner = format!("process {}, tier {tier:?}", process::id()).into_bytes();
        owner.resize(OWNER_LEN, 0);
        let signed = table.write_all_at(&owner, OWNER_AT).and_then(|()| self.sync());
        signed.map_err(|error| self.unusable("", error))?;
        Ok((table, data))
    }

    /// A killed owner's last writes can outlive it. They keep its data file open, and so locked.
    fn outwait_writes(&self, data: &File) -> Result<()> {
        for _ in 0..2000 {
            match data.try_lock() {
                Ok(()) => return Ok(()),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
                Err(TryLockError::Error(error)) => return Err(self.unusable("", error)),
            }
        }
        Err(self.in_use(self.signature()))
    }

    /// Names the last owner.
    pub(crate) fn signature(&self) -> Option<String> {
        let signature = self.peek::<OWNER_LEN>(*self.ids().ok()?.first()?, OWNER_AT).ok()?;
        Some(String::from_utf8_lossy(&signature).into_owned())
    }

    fn ids(&self) -> io::Result<BTreeSet<u64>> {
        Ok(self.names()?.iter().filter_map(|name| id_in_name(name)).collect())
    }

    fn peek<const LEN: usize>(&self, id: u64, offset: u64) -> io::Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        let table = self.open(&file_name(id, TABLE), OFlags::RDONLY | OFlags::NONBLOCK)?;
        table.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }
}

/// Whether `name` is that of a table or a data file.
pub fn is_disk_file(name: &str) -> bool {
    id_in_name(name).is_some()
}

fn file_name(id: u64, kind: &str) -> String {
    format!("kvrack-{id:016x}{kind}")
}

fn id_in_name(name: &str) -> Option<u64> {
    split_file_name(name).filter(|(_, kind)| [TABLE, DATA].contains(kind)).map(|(id, _)| id)
}
