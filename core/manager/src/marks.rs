//! What has been cleared, kept apart from the tiers so that it holds even for one that is down.
//!
//! A clear leaves a mark, which is a stamp. Every chunk of its target with an earlier stamp is void,
//! wherever it turns up: in a store that was under way, in a late write, or in a scan.

use std::{
    collections::BTreeMap,
    fs::{DirBuilder, File},
    io::{
        self,
        ErrorKind::{NotADirectory, NotFound},
        Write,
    },
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use kvrack_backend::{Error, ErrorKind, Key, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use kvrack_chunk::{Owner, Stamp, Target};

const VERSION: u64 = 1;

/// Gives out stamps. They follow the wall clock, so they also rise past those that this process
/// has not seen, and they rise even if that clock is set back.
pub(crate) struct Stamps(Stamp);

impl Stamps {
    pub(crate) fn after(latest: Stamp) -> Self {
        Self(latest)
    }

    pub(crate) fn next(&mut self) -> Stamp {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as Stamp;
        self.0 = now.max(self.0.saturating_add(1));
        self.0
    }

    /// A stamp that no mark so far voids, and that every later one does.
    pub(crate) fn latest(&self) -> Stamp {
        self.0
    }

    pub(crate) fn saw(&mut self, stamp: Stamp) {
        self.0 = self.0.max(stamp);
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Marks {
    version: u64,
    all: Stamp,
    models: BTreeMap<u64, Stamp>,
    tenants: BTreeMap<u64, Stamp>,
    /// What is being cleared now. All of it is void, until its mark is set.
    #[serde(skip)]
    pub(crate) under_way: Vec<Target>,
}

impl Marks {
    pub(crate) fn voids(&self, owner: Owner, stamp: Stamp) -> bool {
        stamp < self.of(owner) || self.under_way.iter().any(|target| target.takes(owner))
    }

    /// The latest mark that took `owner`'s chunks, or 0.
    pub(crate) fn of(&self, owner: Owner) -> Stamp {
        let marks = [self.models.get(&owner.model), self.tenants.get(&owner.tenant)];
        marks.into_iter().flatten().fold(self.all, |a, b| a.max(*b))
    }

    pub(crate) fn latest(&self) -> Stamp {
        self.models.values().chain(self.tenants.values()).fold(self.all, |a, b| a.max(*b))
    }

    pub(crate) fn add(&mut self, target: Target, stamp: Stamp) {
        let mark = match target {
            Target::All => &mut self.all,
            Target::Model(model) => self.models.entry(model).or_default(),
            Target::Tenant(tenant) => self.tenants.entry(tenant).or_default(),
        };
        *mark = stamp.max(*mark);
        if let Target::All = target {
            self.models.retain(|_, mark| *mark > stamp);
            self.tenants.retain(|_, mark| *mark > stamp);
        }
    }

    /// The file for the marks of one store. Managers with no store in common share no file.
    pub(crate) fn file(state_dir: &Path, store: &str) -> PathBuf {
        state_dir.join(format!(
            "cleared-{:.32}.json",
            Key::new(Sha256::digest(store).into()).to_string()
        ))
    }

    /// The marks of all `files` together. One that does not exist has none.
    pub(crate) fn load(files: &[PathBuf]) -> Result<Self> {
        let mut marks = Self::default();
        for file in files {
            let found = Self::read(file).map_err(|error| error.context(file.display()))?;
            marks.add(Target::All, found.all);
            found.models.into_iter().for_each(|(id, mark)| marks.add(Target::Model(id), mark));
            found.tenants.into_iter().for_each(|(id, mark)| marks.add(Target::Tenant(id), mark));
        }
        Ok(marks)
    }

    /// Blocks until the marks are durable in each of `files`.
    pub(crate) fn save(self, files: &[PathBuf]) -> Result<()> {
        let marks = Self { version: VERSION, ..self };
        files.iter().try_for_each(|file| {
            marks.write(file).map_err(|error| {
                let message = format!("{error}; set state_dir to a writable folder");
                Error::config(message).context(file.display())
            })
        })
    }

    fn read(file: &Path) -> Result<Self> {
        let unreadable = |error: &dyn std::fmt::Display| {
            Error::config(format!(
                "{error}; it lists what was cleared, so restore it, or remove it and clear again"
            ))
        };
        let text = match std::fs::read(file) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                return Ok(Self::default());
            }
            other => other.map_err(|error| unreadable(&error))?,
        };
        let json: serde_json::Value = serde_json::from_slice(&text).map_err(|e| unreadable(&e))?;
        if let Some(version) = json["version"].as_u64().filter(|version| *version > VERSION) {
            let message = format!("it has version {version}, which needs a newer kvrack");
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        serde_json::from_value(json).map_err(|error| unreadable(&error))
    }

    fn write(&self, file: &Path) -> io::Result<()> {
        let folder = file.parent().unwrap_or(Path::new("."));
        let new_folders = folder.ancestors().take_while(|folder| !folder.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec(self)?)?;
        draft.as_file().sync_all()?;
        draft.persist(file)?;
        folder
            .ancestors()
            .take(new_folders + 1)
            .try_for_each(|folder| File::open(folder)?.sync_all())
    }
}
