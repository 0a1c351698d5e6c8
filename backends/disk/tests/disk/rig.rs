//! A store in a temporary folder, driven without `async`, with records that can be checked.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use kvrack_backend::{
    Backend, BufferMut, Cursor, Error, Factory, Found, Header, Key, Read, Record, Result, Settings,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use super::subject;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// A record's number and length, from which all of it follows.
pub(crate) type Sample = (u64, usize);

pub(crate) fn samples(numbers: impl IntoIterator<Item = u64>, len: usize) -> Vec<Sample> {
    numbers.into_iter().map(|number| (number, len)).collect()
}

fn key(number: u64) -> Key {
    let mut bytes = [7; 32];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    Key::new(bytes)
}

fn header((number, len): Sample) -> Header {
    Header::new(format!("record {number} of {len} bytes").as_bytes()).unwrap()
}

/// Its period is odd, so that no two blocks nearby are equal.
fn payload((number, len): Sample) -> Vec<u8> {
    let mut bytes = format!("{number:011}/{len:010};").repeat(len.div_ceil(23)).into_bytes();
    bytes.truncate(len);
    bytes
}

pub(crate) fn record(sample: Sample) -> Record {
    let mut buffer = BufferMut::zeroed(sample.1);
    buffer.bytes_mut().unwrap().copy_from_slice(&payload(sample));
    Record { key: key(sample.0), header: header(sample), payload: buffer.seal() }
}

pub(crate) fn folder() -> TempDir {
    tempfile::tempdir_in(subject::SCRATCH).unwrap()
}

/// The store's `table` or `data` file.
pub(crate) fn file(folder: impl AsRef<Path>, kind: &str) -> PathBuf {
    let mut paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.extension().is_some_and(|it| it == kind)).unwrap()
}

pub(crate) fn overwrite(path: &Path, offset: usize, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

pub(crate) fn truncate(path: &Path, len: usize) {
    File::options().write(true).open(path).unwrap().set_len(len as u64).unwrap();
}

/// Where a slot is in its table.
pub(crate) fn slot_at(number: usize) -> usize {
    4096 + 256 * number
}

/// The bytes that `du` would show.
pub(crate) fn usage(path: impl AsRef<Path>) -> usize {
    let entries = fs::read_dir(&path).into_iter().flatten();
    let inside: usize = entries.map(|entry| usage(entry.unwrap().path())).sum();
    fs::metadata(path).unwrap().blocks() as usize * 512 + inside
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, parts: &[&str]) {
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

/// Dropping it skips `close`, and so leaves the files as a killed process would.
pub(crate) struct Disk {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) runtime: Runtime,
}

impl Disk {
    pub(crate) fn open(folder: impl AsRef<Path>, capacity: usize) -> Self {
        let mut options = subject::engines().remove(0);
        options["path"] = json!(folder.as_ref());
        Self::open_with(options, capacity).unwrap()
    }

    pub(crate) fn open_with(options: Value, capacity: usize) -> Result<Self> {
        Self::open_as(&Settings::new("nvme", Some(capacity as u64), options))
    }

    pub(crate) fn open_as(settings: &Settings) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_time().build().unwrap();
        Ok(Self { backend: runtime.block_on(subject::factory().open(settings))?, runtime })
    }

    pub(crate) fn refusal(options: Value) -> Error {
        Self::open_with(options, MIB).err().expect("it opened")
    }

    pub(crate) fn notices(&self) -> String {
        self.backend.info().notices.join("\n")
    }

    /// The manager's account of these records.
    pub(crate) fn charge(&self, lens: impl IntoIterator<Item = usize>) -> usize {
        let footprint = self.backend.info().footprint;
        (footprint.fixed + lens.into_iter().map(|len| footprint.of(len)).sum::<u64>()) as usize
    }

    pub(crate) fn try_put(&self, samples: &[Sample]) -> Vec<Result<()>> {
        let put = |batch: &[Sample]| self.backend.put(batch.iter().copied().map(record).collect());
        samples.chunks(1024).flat_map(|batch| self.runtime.block_on(put(batch))).collect()
    }

    #[track_caller]
    pub(crate) fn put(&self, samples: &[Sample]) {
        self.try_put(samples).into_iter().collect::<Result<()>>().unwrap();
    }

    /// Whether each record is there. A wrong byte fails the test.
    pub(crate) fn get(&self, samples: &[Sample]) -> Vec<Result<bool>> {
        let read =
            |&(number, len): &Sample| Read { key: key(number), into: BufferMut::zeroed(len) };
        let get = |batch: &[Sample]| self.backend.get(batch.iter().map(read).collect());
        let results = samples.chunks(1024).flat_map(|batch| self.runtime.block_on(get(batch)));
        let check = |(result, &sample): (Result<_>, _)| {
            let Some(Found { header: found, buffer, len }) = result? else {
                return Ok(false);
            };
            assert_eq!((found, len), (header(sample), sample.1));
            assert!(buffer.bytes()? == payload(sample), "wrong bytes in {sample:?}");
            Ok(true)
        };
        results.zip(samples).map(check).collect()
    }

    pub(crate) fn remove(&self, samples: &[Sample]) {
        for batch in samples.chunks(1024) {
            let removed = self.backend.remove(batch.iter().map(|sample| key(sample.0)).collect());
            self.runtime.block_on(removed).into_iter().collect::<Result<()>>().unwrap();
        }
    }

    /// Every record, in the order of their numbers.
    pub(crate) fn scan(&self) -> Vec<Sample> {
        let (mut listed, mut next) = (BTreeSet::new(), Some(Cursor::default()));
        while let Some(cursor) = next {
            let page = self.runtime.block_on(self.backend.scan(cursor)).unwrap();
            for listing in page.listings {
                let number = u64::from_le_bytes(*listing.key.as_bytes().first_chunk().unwrap());
                assert_eq!(listing.header, header((number, listing.len)));
                assert!(listed.insert((number, listing.len)), "{number} is listed twice");
            }
            next = page.next;
        }
        listed.into_iter().collect()
    }

    pub(crate) fn flush(&self) {
        self.runtime.block_on(self.backend.flush()).unwrap();
    }

    pub(crate) fn wipe(&self) {
        self.runtime.block_on(self.backend.wipe()).unwrap();
    }

    pub(crate) fn resize(&self, capacity: usize) -> Result<()> {
        self.runtime.block_on(self.backend.resize(capacity as u64))
    }

    pub(crate) fn close(self) {
        self.runtime.block_on(self.backend.close()).unwrap();
    }

    /// These records, given in the order of their numbers, read back whole, and there is no other.
    #[track_caller]
    pub(crate) fn assert_holds(&self, samples: &[Sample]) {
        assert_eq!(self.scan(), samples);
        assert_eq!(self.get(samples), vec![Ok(true); samples.len()]);
    }
}
