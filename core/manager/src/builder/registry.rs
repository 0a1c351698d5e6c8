//! The persistent and shared stores that this host has used: one file for each in `state_dir`.
//!
//! A manager locks the files of its stores while it runs, so that another's clear does not open
//! them, and only leaves its mark.
//! All of this blocks.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    fs::{self, File, OpenOptions, TryLockError},
    io::{
        self,
        ErrorKind::{NotADirectory, NotFound},
        Write,
    },
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use kvrack_backend::{Result, Storage};
use kvrack_config::Config;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{folders, plan::Plan};
use crate::marks;

const PREFIX: &str = "store-";
/// What a backend's description shows in place of a secret.
const HIDDEN: &str = "<hidden>";

/// All that is needed to open a store again.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Location {
    pub(super) store: String,
    /// A shared store is never opened for a clear, and its `tier` has no options.
    pub(super) is_shared: bool,
    /// An entry of `tiers`, with no secret.
    pub(super) tier: Value,
    pub(super) base_dir: PathBuf,
    pub(super) key_files: Vec<PathBuf>,
    /// What its `path` option names.
    pub(super) folders: Vec<PathBuf>,
    /// What it has named before. A part or a copy of the store may still lie there.
    pub(super) former_folders: BTreeSet<PathBuf>,
}

/// A store of a running manager.
pub(super) struct Registration {
    file: PathBuf,
    pub(super) location: Location,
    lock: Option<File>,
}

impl Registration {
    pub(super) fn new(config: &Config, plan: &Plan, store: String) -> Self {
        let mut options = plan.settings.options.as_object().cloned().unwrap_or_default();
        let (shown, is_shared) =
            (&plan.description.options, plan.description.storage == Storage::Shared);
        let is_shown =
            |key: &str| shown.get(key).is_some_and(|it| !it.to_string().contains(HIDDEN));
        options.retain(|key, _| !is_shared && is_shown(key));
        let capacity = format!("{} B", plan.capacity);
        let mut tier = json!({"name": plan.settings.tier, "capacity": capacity, "eviction": "fifo", "options": options});
        match &plan.library {
            Some(library) => tier["library"] = library.to_string_lossy().into(),
            None => tier["type"] = plan.factory.name().into(),
        }
        let file = config.state_dir.join(format!("{PREFIX}{}.json", marks::hash_of(&store)));
        let location = Location {
            store,
            is_shared,
            tier,
            base_dir: config.base_dir.clone(),
            key_files: config.encryption.key_files.clone(),
            folders: folders::of(plan).filter(|_| !is_shared).map(|(_, folder)| folder).collect(),
            former_folders: BTreeSet::new(),
        };
        Self { file, location, lock: None }
    }

    /// A failure only costs what a `state_dir` that gets lost would, so it does not stop a start.
    pub(super) fn write(mut self) -> Self {
        if let Err(error) = self.try_write() {
            tracing::warn!(
                "{}: {error}; set state_dir to a writable folder, or a clear will fail",
                self.file.display()
            );
        }
        self
    }

    fn try_write(&mut self) -> io::Result<()> {
        let folder = self.file.parent().unwrap_or(Path::new("."));
        marks::create_folder(folder)?;
        if let Ok(Location { folders, former_folders, .. }) = read(self.file.clone()).location {
            let earlier = folders.into_iter().chain(former_folders);
            self.location.former_folders =
                earlier.filter(|it| !self.location.folders.contains(it)).collect();
        }
        let text = serde_json::to_vec(&self.location)?;
        let mut options = OpenOptions::new();
        let file = options.write(true).create(true).truncate(false).mode(0o600).open(&self.file)?;
        // Only a clear that is looking at the file holds it, and only for that moment.
        file.lock_shared()?;
        let mut file = &*self.lock.insert(file);
        file.write_all(&text)?;
        file.set_len(text.len() as u64)?;
        file.sync_all()?;
        File::open(folder)?.sync_all()
    }
}

impl Drop for Registration {
    /// A child that was forked meanwhile would keep the lock.
    fn drop(&mut self) {
        self.lock.iter().for_each(|file| drop(file.unlock()));
    }
}

/// A store that some manager has registered.
pub(super) struct Entry {
    pub(super) file: PathBuf,
    pub(super) location: Result<Location>,
    pub(super) is_in_use: bool,
}

/// All of them, the most recently opened first.
pub(super) fn entries(state_dir: &Path) -> io::Result<Vec<Entry>> {
    let listing = match fs::read_dir(state_dir) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
        listing => listing?.collect::<io::Result<Vec<_>>>()?,
    };
    let is_entry = |it: &&fs::DirEntry| it.file_name().to_string_lossy().starts_with(PREFIX);
    let mut files: Vec<_> = listing.iter().filter(is_entry).collect();
    files.sort_by_cached_key(|it| Reverse(it.metadata().and_then(|it| it.modified()).ok()));
    Ok(files.into_iter().map(|it| read(it.path())).collect())
}

fn read(path: PathBuf) -> Entry {
    let mut is_in_use = false;
    let location = File::open(&path).and_then(|file| {
        is_in_use = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        file.unlock()?;
        Ok(serde_json::from_reader(io::BufReader::new(file))?)
    });
    Entry { file: path, location: location.map_err(Into::into), is_in_use }
}
