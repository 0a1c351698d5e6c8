//! Finds the folders whose drives have failed, hang or are not mounted, before the store opens.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::ReadOnlyFilesystem},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use rustix::fs::{Mode, OFlags};

use crate::{deadline::overdue, folder::is_disk_file, health::is_broken};

/// The folders whose drives are broken or do not answer within `limit`, each with its error. A path
/// that is merely wrong is not among them. Blocks.
///
/// A check that hangs is left behind. It takes no lock, creates nothing and changes no file's
/// content, so it may end at any time.
pub(crate) fn failed_drives(
    folders: &[PathBuf],
    limit: Duration,
) -> io::Result<Vec<(PathBuf, io::Error)>> {
    let start = |folder: &PathBuf| {
        let (folder, (reply, answer)) = (folder.clone(), mpsc::channel());
        let check = move || drop(reply.send(read_error(&folder).or_else(|| write_error(&folder))));
        thread::Builder::new().name("kvrack-check".into()).spawn(check).map(|_| answer)
    };
    let answers = folders.iter().map(start).collect::<io::Result<Vec<_>>>()?;
    let started = Instant::now();
    let failed = folders.iter().zip(answers).filter_map(|(folder, answer)| {
        let answer = answer.recv_timeout(limit.saturating_sub(started.elapsed()));
        Some((folder.clone(), answer.unwrap_or_else(|_| Some(overdue(limit)))?))
    });
    Ok(failed.collect())
}

/// The missing folders that would be made on the root file system, although the store lies only on
/// others. Such a folder is taken to be that of a drive which is not mounted. Chunks there would fill
/// the system's disk, and no clear could reach them once the drive was mounted over them. Blocks.
pub(crate) fn unmounted_drives(folders: &[PathBuf]) -> Vec<PathBuf> {
    let device = |path: &Path| path.ancestors().find_map(|it| Some(it.metadata().ok()?.dev()));
    let is_on_root = |folder: &PathBuf| device(folder) == device(Path::new("/"));
    let has_store = |folder: &&PathBuf| {
        let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().to_str().is_some_and(is_disk_file))
    };
    let with_store: Vec<_> = folders.iter().filter(has_store).collect();
    if with_store.is_empty() || with_store.into_iter().any(is_on_root) {
        return Vec::new();
    }
    let is_missing = |folder: &PathBuf| folder.try_exists().is_ok_and(|exists| !exists);
    folders.iter().filter(|folder| is_missing(folder) && is_on_root(folder)).cloned().collect()
}

fn read_error(folder: &Path) -> Option<io::Error> {
    let try_files = || {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(is_disk_file) && entry.file_type()?.is_file()
            {
                let file = File::options().read(true).write(true).open(entry.path())?;
                file.read_at(&mut [0], 0).and_then(|_| file.sync_data())?;
            }
        }
        Ok(())
    };
    // A file system turns read-only when it finds errors.
    try_files().err().filter(|error| is_broken(error) || error.kind() == ReadOnlyFilesystem)
}

/// Reads may be answered from the page cache, and a frozen file system blocks only writes. The
/// folder's time is the one thing that can be written without owning the store.
fn write_error(folder: &Path) -> Option<io::Error> {
    let touch = || {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::open(folder, flags, Mode::empty())?);
        folder.set_modified(SystemTime::now()).and(folder.sync_all())
    };
    touch().err().filter(is_broken)
}
