//! A folder of `state_dir` with one small file for each item, so that managers need no lock to share
//! it. All of this blocks.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::NotFound, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::marks::create_folder;

#[derive(Clone)]
pub(crate) struct StateFiles {
    pub(crate) folder: PathBuf,
}

impl StateFiles {
    /// Durably, and all or nothing.
    pub(crate) fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        create_folder(&self.folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(bytes)?;
        draft.as_file().sync_all()?;
        draft.persist(self.folder.join(name))?;
        File::open(&self.folder)?.sync_all()
    }

    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.folder.join(name)) {
            Err(error) if error.kind() == NotFound => Ok(()),
            removed => removed.and_then(|()| File::open(&self.folder)?.sync_all()),
        }
    }

    /// What `parse` makes of each file, the latest written first. One that it cannot read is logged.
    pub(crate) fn read_all<T>(&self, parse: impl Fn(&[u8]) -> Option<T>) -> Vec<T> {
        let read = |path: &Path| -> io::Result<(SystemTime, T)> {
            let item = parse(&fs::read(path)?);
            let item = item.ok_or(io::Error::other("it is damaged, or a newer kvrack's"))?;
            Ok((path.metadata()?.modified()?, item))
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        // The names of drafts start with a dot.
        let files = entries.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
        let mut items = Vec::new();
        for path in files.map(|entry| entry.path()) {
            match read(&path) {
                Ok(item) => items.push(item),
                Err(error) if error.kind() == NotFound => {}
                Err(error) => tracing::warn!("{} is passed over: {error}", path.display()),
            }
        }
        items.sort_by(|(one, _), (other, _)| other.cmp(one));
        items.into_iter().map(|(_, item)| item).collect()
    }
}
