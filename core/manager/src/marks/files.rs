//! The marks in `state_dir`, one file for each store. All of this blocks.

use std::{
    fs::{DirBuilder, File, Metadata},
    io::{
        self,
        ErrorKind::{NotADirectory, NotFound},
        Write,
    },
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, ErrorKind, Key, Result};
use sha2::{Digest, Sha256};

use super::Marks;

/// The file for one store. Managers with no store in common share no file.
pub(crate) fn file_of(state_dir: &Path, store: &str) -> PathBuf {
    state_dir.join(format!("cleared-{}.json", hash_of(store)))
}

/// The file with every clear that was made on this host, for the stores that it has yet to meet.
pub(crate) fn file_of_host(state_dir: &Path) -> PathBuf {
    state_dir.join("cleared.json")
}

/// Gives the host's marks to each store that has no file yet.
pub(crate) fn adopt(state_dir: &Path, files: &[PathBuf]) -> Result<()> {
    let new: Vec<_> = files.iter().filter(|it| it.symlink_metadata().is_err()).cloned().collect();
    let marks = if new.is_empty() { Marks::default() } else { load(&[file_of_host(state_dir)])? };
    if marks.is_empty() { Ok(()) } else { save(&marks, &new) }
}

/// What stands for a store in the names of files.
pub(crate) fn hash_of(store: &str) -> String {
    format!("{:.32}", Key::new(Sha256::digest(store).into()).to_string())
}

/// The marks of all `files` together. One that does not exist has none.
pub(crate) fn load(files: &[PathBuf]) -> Result<Marks> {
    let mut marks = Marks::default();
    for file in files {
        marks.merge(&read(file).map_err(|error| error.context(file.display()))?);
    }
    Ok(marks)
}

/// What changes whenever one of `files` is replaced.
pub(crate) fn versions(files: &[PathBuf]) -> Vec<Option<(u64, i64, i64)>> {
    let version = |it: Metadata| (it.ino(), it.mtime(), it.mtime_nsec());
    files.iter().map(|file| file.metadata().ok().map(version)).collect()
}

/// Adds the marks to each of `files`, durably.
pub(crate) fn save(marks: &Marks, files: &[PathBuf]) -> Result<()> {
    files.iter().try_for_each(|file| {
        add_to(file, marks).map_err(|error| {
            let message = format!("{error}; set state_dir to a writable folder");
            Error::config(message).context(file.display())
        })
    })
}

/// Creates a private folder, durably.
pub(crate) fn create_folder(folder: &Path) -> io::Result<()> {
    let new_folders = folder.ancestors().take_while(|folder| !folder.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    folder.ancestors().skip(1).take(new_folders).try_for_each(|it| File::open(it)?.sync_all())
}

fn read(file: &Path) -> Result<Marks> {
    let marks = match std::fs::read(file) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(Marks::default()),
        text => text.map_err(Error::from).and_then(|text| Marks::from_json(&text)),
    };
    marks.map_err(|error| match error.kind() {
        ErrorKind::Incompatible => error,
        _ => Error::config(format!(
            "{error}; it lists what was cleared, so restore it, or remove it and clear again"
        )),
    })
}

fn add_to(file: &Path, marks: &Marks) -> Result<()> {
    let path = file.parent().unwrap_or(Path::new("."));
    create_folder(path)?;
    // Two managers on one host write the same file if they share a store.
    let folder = File::open(path)?;
    folder.lock()?;
    let written = (|| {
        let mut all = read(file).unwrap_or_default();
        all.merge(marks);
        let mut draft = tempfile::NamedTempFile::new_in(path)?;
        draft.write_all(&all.to_json()?)?;
        draft.as_file().sync_all()?;
        draft.persist(file).map_err(io::Error::from)?;
        Ok(folder.sync_all()?)
    })();
    // A child that was forked meanwhile would keep the lock.
    folder.unlock()?;
    written
}
