//! A backend with one file for each chunk, in a folder that several hosts can share over NFS.
//! A file holds the header's length in one byte, the header, and the payload.
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind::*, Read as _, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::{collections::BTreeSet, path::Path, path::PathBuf, sync::Arc};

use kvrack_sdk::tokio::{sync::RwLock, task::spawn_blocking};
use kvrack_sdk::*;

kvrack_sdk::export!(FilesFactory);

struct FilesFactory;

#[async_trait]
impl Factory for FilesFactory {
    fn name(&self) -> &str {
        "files"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(configure(settings)?.1)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let (folder, _) = configure(settings)?;
        let made = if settings.read_only { Ok(()) } else { folder.make(&folder.root) };
        made.and_then(|()| folder.root.read_dir()).map_err(|error| {
            Error::config(format!("options.path: {:?}: {error}; mount or create it", folder.root))
        })?;
        Ok(Arc::new(Files(Arc::new(RwLock::with_max_readers(folder, 32)))))
    }
}

fn configure(settings: &Settings) -> Result<(Folder, Description)> {
    let mut options = settings.options()?;
    let path = options.path("path")?;
    let mode = if options.bool("private", true)? { 0o700 } else { 0o777 };
    let description = Description::new(Storage::Shared, options.finish()?);
    let root = path.ok_or_else(|| options.error("path", "is missing; name the shared folder"))?;
    Ok((Folder { root, mode }, description))
}

/// Each job holds the lock for reading, which bounds their number and lets `close` wait for them.
struct Files(Arc<RwLock<Folder>>);

impl Files {
    /// Runs a job for each item, on threads that may block. A job owns its item, so its
    /// buffer stays valid even if the call is dropped.
    async fn each<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        job: fn(&Folder, I) -> Result<T>,
    ) -> Vec<Result<T>> {
        let (mut jobs, mut results) = (Vec::new(), Vec::new());
        for item in items {
            let folder = self.0.clone().read_owned().await;
            let job = move || job(&folder, item).map_err(|it| it.context(folder.root.display()));
            jobs.push(spawn_blocking(job));
        }
        for job in jobs {
            results.push(job.await.unwrap_or_else(|panic| Err(io::Error::from(panic).into())));
        }
        results
    }
}

#[async_trait]
impl Backend for Files {
    fn info(&self) -> Info {
        Info::new(Storage::Shared)
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        self.each(records, Folder::write).await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        self.each(reads, Folder::read).await
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        self.each(keys, |folder, key| Ok(folder.open(key)?.map(|(_, listing)| listing.len))).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.each(keys, |it, key| unless_gone(fs::remove_file(it.path(key))).map(drop)).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.each(vec![cursor.position() as u8], Folder::list).await.remove(0)
    }

    /// Contents are synced as they are written, which leaves the names.
    async fn flush(&self) -> Result<()> {
        let names = (0..=u8::MAX).map(shard).chain([".".into()]).collect();
        let sync = |it: &Folder, name: String| {
            unless_gone(File::open(it.root.join(name)).and_then(|it| it.sync_all())).map(drop)
        };
        self.each(names, sync).await.into_iter().collect()
    }

    async fn close(&self) -> Result<()> {
        drop(self.0.write().await);
        Ok(())
    }
}

struct Folder {
    root: PathBuf,
    mode: u32,
}

impl Folder {
    /// Readers on any host see the old file or the new one, and never part of one.
    fn write(&self, Record { key, header, payload }: Record) -> Result<()> {
        let (path, header, payload) = (self.path(key), header.as_bytes(), payload.bytes()?);
        // Random, since process ids repeat across hosts.
        let draft = path.with_extension(format!("{:x}.tmp", RandomState::new().hash_one(key)));
        let write = || {
            self.make(&path.with_file_name(""))?;
            let mode = self.mode & 0o666;
            let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
            file.write_all(&[&[header.len() as u8], header].concat())?;
            file.write_all(payload)?;
            file.sync_data().and_then(|()| fs::rename(&draft, &path))
        };
        Ok(write().inspect_err(|_| drop(fs::remove_file(&draft)))?)
    }

    /// The file, read up to its payload. One that is too short for a record is a miss.
    fn open(&self, key: Key) -> Result<Option<(File, Listing)>> {
        let open = || {
            let (mut file, mut header_len) = (File::open(self.path(key))?, [0]);
            file.read_exact(&mut header_len)?;
            let mut header = vec![0; header_len[0].into()];
            file.read_exact(&mut header)?;
            let len = (file.metadata()?.len() as usize).saturating_sub(1 + header.len());
            let header = Header::new(&header).ok().filter(|_| len > 0);
            Ok(header.map(|header| (file, Listing { key, header, len })))
        };
        Ok(unless_gone(open())?.flatten())
    }

    fn read(&self, mut read: Read) -> Result<Option<Found>> {
        let Some((mut file, listing)) = self.open(read.key)? else { return Ok(None) };
        let Listing { header, len, .. } = listing;
        read.check_fits(len)?;
        let filled = unless_gone(file.read_exact(&mut read.into.bytes_mut()?[..len]))?;
        Ok(filled.map(|()| Found { header, buffer: read.into, len }))
    }

    fn list(&self, number: u8) -> Result<Page> {
        let entries = self.root.join(shard(number)).read_dir().and_then(Iterator::collect);
        let entries: Vec<_> = unless_gone(entries)?.unwrap_or_default();
        let keys = entries.iter().filter_map(|it| Key::from_hex(it.file_name().to_str()?));
        // A set, since a name that is replaced meanwhile may come twice.
        let found = BTreeSet::from_iter(keys).into_iter().flat_map(|it| self.open(it).transpose());
        let listings = found.map(|found| Ok(found?.1)).collect::<Result<_>>()?;
        Ok(Page { listings, next: number.checked_add(1).map(|next| Cursor::at(next.into())) })
    }

    /// Spread by the last byte, since all the keys of a model start the same.
    fn path(&self, key: Key) -> PathBuf {
        self.root.join(shard(key.as_bytes()[31])).join(key.to_string())
    }

    fn make(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(self.mode).create(path)
    }
}

fn shard(number: u8) -> String {
    format!("{number:02x}")
}

/// Another host may remove or replace a file at any moment, even while it is open here.
fn unless_gone<T>(result: io::Result<T>) -> Result<Option<T>> {
    let is_gone = |kind| matches!(kind, NotFound | StaleNetworkFileHandle | UnexpectedEof);
    Ok(result.map(Some).or_else(|it| if is_gone(it.kind()) { Ok(None) } else { Err(it) })?)
}
