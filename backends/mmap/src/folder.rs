//! The files of a store in its folder.
//!
//! Their names carry the store's id, and a blob's its format version too. That, and not their
//! content, marks them as kvrack's, so no other file is ever touched.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Write},
    path::Path,
    process,
    sync::Arc,
};

use kvrack_backend::{Error, Result};
use kvrack_store::{LockedFolder, is_disk_file, new_store_id, split_file_name};
use rustix::fs::{AtFlags, OFlags, renameat, unlinkat};

use crate::{
    blob::{self, BLOCK},
    claims::{self, Lent},
    index::{self, Geometry, Index, Listed, VERSION},
};

const INDEX: &str = ".index.json";
const DRAFT: &str = ".index.draft";
/// More than an index of the most blobs has.
const LONGEST_INDEX: u64 = 16 << 20;

pub(crate) struct Folder {
    pub(crate) locked: Arc<LockedFolder>,
    pub(crate) store: u64,
    owner: String,
}

/// What was in a folder when it was locked.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) blobs: BTreeSet<u16>,
    pub(crate) index: Option<io::Result<Vec<u8>>>,
    pub(crate) lent: Vec<Lent>,
}

impl Folder {
    /// Locks the folder, and refuses one that is not for this backend. Nothing in it is written.
    pub(crate) fn lock(path: &Path, tier: &str) -> Result<(Self, Contents)> {
        let (locked, lent) = match claims::inherit(path) {
            Some(inherited) => inherited,
            None => (Arc::new(LockedFolder::lock(path, owner_of)?), Vec::new()),
        };
        let (mut stores, mut contents) = (BTreeSet::new(), Contents { lent, ..Default::default() });
        for name in locked.names().map_err(|error| locked.unusable("", error))? {
            if is_disk_file(&name) {
                return Err(locked.error(
                    "holds the store of a disk tier; choose another folder, or delete its \
                     kvrack-* files",
                ));
            }
            let Some((store, rest)) = split_file_name(&name) else { continue };
            if rest == INDEX {
                contents.index = Some(read(&locked, &name));
            } else if let Some((version, number)) = blob_in_name(rest) {
                // Not the index's version, which one flipped bit would change.
                locked.check_version(version, VERSION)?;
                contents.blobs.extend(number);
            } else {
                continue;
            }
            stores.insert(store);
        }
        let store = locked.only_store(&stores)?.map_or_else(new_store_id, Ok)?;
        let owner = format!("process {}, tier {tier:?}", process::id());
        Ok((Self { locked, store, owner }, contents))
    }

    /// Without holes, no space would ever be given back.
    pub(crate) fn check_holes(&self) -> Result<()> {
        let name = self.name(DRAFT);
        let probed = self.create(&name).and_then(|file| blob::punch(&file, &(0..BLOCK)));
        let _ = self.delete(&name);
        match probed.map_err(|error| (error.kind(), error)) {
            Err((io::ErrorKind::Unsupported, _)) => Err(self.locked.error(
                "is on a file system that cannot punch holes; choose another folder, or a disk tier",
            )),
            // What is stored can still be read.
            Ok(()) | Err((io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded, _)) => Ok(()),
            Err((_, error)) => Err(self.locked.unusable("", error)),
        }
    }

    pub(crate) fn blob_name(&self, number: u16) -> String {
        self.name(&format!(".v{VERSION}.{number}.blob"))
    }

    pub(crate) fn create(&self, name: &str) -> io::Result<File> {
        self.locked.open(name, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC)
    }

    pub(crate) fn delete(&self, name: &str) -> io::Result<()> {
        Ok(unlinkat(&self.locked, name, AtFlags::empty())?)
    }

    pub(crate) fn index(&self, geometry: Geometry, blobs: Vec<Listed>) -> Index {
        let (store_id, owner) = (format!("{:016x}", self.store), self.owner.clone());
        Index { version: VERSION, store_id, owner, geometry, blobs }
    }

    /// Replaces the index in one step.
    pub(crate) fn write_index(&self, index: &Index) -> io::Result<()> {
        let (text, draft) = (serde_json::to_string_pretty(index)? + "\n", self.name(DRAFT));
        blob::check_limit(text.len() as u64)?;
        let mut file = self.create(&draft)?;
        let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_data());
        written.inspect_err(|_| drop(self.delete(&draft)))?;
        Ok(renameat(&self.locked, &draft, &self.locked, self.name(INDEX))?)
    }

    pub(crate) fn failed(&self, doing: &str, error: io::Error) -> Error {
        Error::from(error).context(doing).context(self.locked.path().display())
    }

    fn name(&self, rest: &str) -> String {
        format!("kvrack-{:016x}{rest}", self.store)
    }
}

/// The version in the end of a blob's name, and its number if the version is this one.
fn blob_in_name(rest: &str) -> Option<(u64, Option<u16>)> {
    let (version, number) = rest.strip_prefix(".v")?.strip_suffix(".blob")?.split_once('.')?;
    let version = version.parse().ok()?;
    if version > VERSION {
        return Some((version, None));
    }
    let number = number.parse().ok()?;
    (rest == format!(".v{VERSION}.{number}.blob")).then_some((version, Some(number)))
}

fn read(folder: &LockedFolder, name: &str) -> io::Result<Vec<u8>> {
    let (file, mut text) = (folder.open(name, OFlags::RDONLY | OFlags::NONBLOCK)?, Vec::new());
    file.take(LONGEST_INDEX).read_to_end(&mut text).map(|_| text)
}

fn owner_of(folder: &LockedFolder) -> Option<String> {
    let is_index = |name: &String| split_file_name(name).is_some_and(|(_, rest)| rest == INDEX);
    let text = read(folder, &folder.names().ok()?.into_iter().find(is_index)?).ok()?;
    index::parse(&text).ok().map(|index| index.owner)
}
