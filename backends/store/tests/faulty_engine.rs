//! The store over an engine whose I/O is short, fails, or ends late.
#![cfg(test)]
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io,
    mem::ManuallyDrop,
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::fs::FileExt,
    },
    sync::Arc,
    time::Duration,
};

use kvrack_backend::{
    Backend, BufferMut, ErrorKind, Header, Key, Read, Record, Settings, async_trait,
};
use kvrack_lock::Mutex;
use kvrack_store::{Batch, Config, Direction, IoEngine, Transfer};
use tempfile::TempDir;
use tokio::sync::oneshot;

const LEN: usize = 64 << 10;
/// Room for two records and no more.
const CAPACITY: u64 = 200 << 10;

enum Fault {
    None,
    /// Moves half of the bytes, and says so.
    Short,
    /// Moves half of the bytes, and fails.
    Fail(io::ErrorKind),
    /// Fails as a drive does.
    Broken,
    /// Says that it has begun, and moves nothing until it is told to.
    Hold(oneshot::Sender<()>, oneshot::Receiver<()>),
}

/// Each transfer meets the next fault in the script.
#[derive(Clone, Default)]
struct Scripted(Arc<Mutex<VecDeque<Fault>>>);

impl Scripted {
    /// How many bytes to move, and what to report.
    async fn next(&self, len: usize) -> (usize, io::Result<usize>) {
        let fault = self.0.lock().pop_front();
        match fault.unwrap_or(Fault::None) {
            Fault::None => (len, Ok(len)),
            Fault::Short => (len / 2, Ok(len / 2)),
            Fault::Fail(kind) => (len / 2, Err(kind.into())),
            Fault::Broken => (0, Err(rustix::io::Errno::IO.into())),
            Fault::Hold(begun, release) => {
                begun.send(()).unwrap();
                release.await.unwrap();
                (len, Ok(len))
            }
        }
    }
}

#[async_trait]
impl IoEngine for Scripted {
    fn has_a_queue_for_each_file(&self) -> bool {
        true
    }

    async fn submit(&self, batch: Arc<Batch>) {
        for (index, Transfer { file, offset, len, buffer }) in batch.transfers().iter().enumerate()
        {
            let (moved, result) = self.next(*len).await;
            let (_, mut span) = buffer.memory();
            // SAFETY: the batch holds the buffer, and that of a read is the only handle.
            unsafe {
                match batch.direction() {
                    Direction::Read => file.read_exact_at(&mut span.as_mut()[..moved], *offset),
                    Direction::Write => file.write_all_at(&span.as_ref()[..moved], *offset),
                }
            }
            .unwrap();
            batch.add(index, result);
        }
    }
}

/// Record `n` has the key `[n; 32]`, and a payload that repeats one byte.
#[derive(Clone)]
struct Rig {
    backend: Arc<dyn Backend>,
    engine: Scripted,
    folder: Arc<TempDir>,
}

impl Rig {
    async fn new() -> Self {
        Self::open(Arc::new(tempfile::tempdir().unwrap())).await
    }

    async fn open(folder: Arc<TempDir>) -> Self {
        Self::open_in(folder, &["a"], CAPACITY).await
    }

    async fn open_in(folder: Arc<TempDir>, names: &[&str], capacity: u64) -> Self {
        let paths: Vec<_> = names.iter().map(|name| folder.path().join(name)).collect();
        let options = serde_json::json!({"path": paths, "direct": false});
        let (settings, engine) = (Settings::new("t", Some(capacity), options), Scripted::default());
        let config = Config::read(&settings, &mut settings.options().unwrap()).unwrap();
        let backend = kvrack_store::open(config, Box::new(engine.clone()), Vec::new());
        Self { backend: backend.await.unwrap(), engine, folder }
    }

    async fn reopen(self) -> Self {
        self.backend.close().await.unwrap();
        Self::open(self.folder).await
    }

    fn script(&self, faults: impl IntoIterator<Item = Fault>) {
        self.engine.0.lock().extend(faults);
    }

    /// Starts a call, and returns once its I/O is held. The sender lets the I/O go on.
    async fn hold<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        call: impl FnOnce(Self) -> F,
    ) -> (tokio::task::JoinHandle<T>, oneshot::Sender<()>) {
        let ((begin, begun), (release, released)) = (oneshot::channel(), oneshot::channel());
        self.script([Fault::Hold(begin, released)]);
        let task = tokio::spawn(call(self.clone()));
        begun.await.unwrap();
        (task, release)
    }

    async fn put(&self, records: &[(u8, u8)]) -> Vec<Result<(), ErrorKind>> {
        let record = |&(key, byte): &(u8, u8)| Record {
            key: Key::new([key; 32]),
            header: Header::default(),
            payload: vec![byte; LEN].into(),
        };
        let results = self.backend.put(records.iter().map(record).collect()).await;
        results.into_iter().map(|result| result.map_err(|error| error.kind())).collect()
    }

    /// The byte that each payload repeats.
    async fn get(&self, keys: &[u8]) -> Vec<Result<Option<u8>, ErrorKind>> {
        let read = |&key: &u8| Read { key: Key::new([key; 32]), into: BufferMut::zeroed(LEN) };
        let byte = |buffer: BufferMut| {
            let bytes = buffer.bytes().unwrap();
            assert!(bytes == vec![bytes[0]; LEN], "the payload is a mix");
            bytes[0]
        };
        let results = self.backend.get(keys.iter().map(read).collect()).await.into_iter();
        results.map(|it| Ok(it.map_err(|it| it.kind())?.map(|found| byte(found.buffer)))).collect()
    }

    /// Whether the data file has `byte` anywhere.
    fn has_byte(&self, byte: u8) -> bool {
        let paths = std::fs::read_dir(self.folder.path().join("a")).unwrap();
        let mut paths = paths.map(|entry| entry.unwrap().path());
        let data = paths.find(|path| path.extension().is_some_and(|it| it == "data")).unwrap();
        std::fs::read(data).unwrap().contains(&byte)
    }

    /// Starts a wipe, and lets the held I/O go on once the wipe has erased `other`.
    async fn wipe_past(&self, other: u8, release: oneshot::Sender<()>) {
        let wipe = tokio::spawn({
            let backend = self.backend.clone();
            async move { backend.wipe().await }
        });
        while self.has_byte(other) {
            tokio::task::yield_now().await;
        }
        self.backend.flush().await.unwrap();
        assert!(!wipe.is_finished());
        release.send(()).unwrap();
        wipe.await.unwrap().unwrap();
    }

    async fn remove(&self, key: u8) {
        assert_eq!(self.backend.remove(vec![Key::new([key; 32])]).await, [Ok(())]);
    }
}

fn bad_writes() -> [(Fault, ErrorKind); 3] {
    [
        (Fault::Short, ErrorKind::Io),
        (Fault::Fail(io::ErrorKind::Other), ErrorKind::Io),
        (Fault::Fail(io::ErrorKind::StorageFull), ErrorKind::Full),
    ]
}

#[tokio::test]
async fn a_bad_write_is_a_miss_also_after_reopening_and_spares_its_batch() {
    for (fault, kind) in bad_writes() {
        let rig = Rig::new().await;
        rig.script([fault]);
        assert_eq!(rig.put(&[(1, 10), (2, 20)]).await, [Err(kind), Ok(())]);
        assert_eq!(rig.get(&[1, 2]).await, [Ok(None), Ok(Some(20))]);
        assert_eq!(rig.reopen().await.get(&[1, 2]).await, [Ok(None), Ok(Some(20))]);
    }
}

#[tokio::test]
async fn a_bad_write_keeps_the_old_record_and_leaks_no_space() {
    let rig = Rig::new().await;
    assert_eq!(rig.put(&[(1, 10)]).await, [Ok(())]);
    for (fault, kind) in bad_writes() {
        rig.script([fault]);
        assert_eq!(rig.put(&[(1, 11)]).await, [Err(kind)]);
    }
    assert_eq!(rig.put(&[(2, 20), (3, 30)]).await, [Ok(()), Err(ErrorKind::Full)]);
    assert_eq!(rig.reopen().await.get(&[1, 2]).await, [Ok(Some(10)), Ok(Some(20))]);
}

#[tokio::test]
async fn a_bad_read_is_no_hit_and_spares_its_batch() {
    let rig = Rig::new().await;
    rig.put(&[(1, 10), (2, 20)]).await;
    rig.script([Fault::Short, Fault::None, Fault::Fail(io::ErrorKind::Other)]);
    let expected = [Err(ErrorKind::Damaged), Ok(Some(20)), Err(ErrorKind::Io)];
    assert_eq!(rig.get(&[1, 2, 1]).await, expected);
    rig.remove(1).await;
    assert_eq!(rig.put(&[(3, 30)]).await, [Ok(())]);
}

#[tokio::test]
async fn an_extent_is_not_reused_while_it_is_read() {
    let rig = Rig::new().await;
    rig.put(&[(1, 10), (2, 20)]).await;
    let (read, release) = rig.hold(|rig| async move { rig.get(&[1]).await }).await;
    rig.remove(1).await;
    assert_eq!(rig.put(&[(3, 30)]).await, [Err(ErrorKind::Full)]);
    release.send(()).unwrap();
    assert_eq!(read.await.unwrap(), [Ok(Some(10))]);
    assert_eq!(rig.put(&[(3, 30)]).await, [Ok(())]);
}

#[tokio::test]
async fn a_dropped_put_keeps_its_extent_and_close_waits_for_it() {
    let rig = Rig::new().await;
    let (put, release) = rig.hold(|rig| async move { rig.put(&[(1, 10)]).await }).await;
    put.abort();
    assert!(put.await.unwrap_err().is_cancelled());
    assert_eq!(rig.put(&[(2, 20), (3, 30)]).await, [Ok(()), Err(ErrorKind::Full)]);
    assert_eq!(rig.get(&[1]).await, [Ok(None)]);

    let (rig, ()) = tokio::join!(biased; rig.reopen(), async { release.send(()).unwrap() });
    assert_eq!(rig.get(&[1, 2]).await, [Ok(Some(10)), Ok(Some(20))]);
}

#[tokio::test]
async fn after_a_bad_write_that_record_and_new_ones_go_to_another_folder() {
    let rig = Rig::open_in(Arc::new(tempfile::tempdir().unwrap()), &["a", "b"], 8 << 20).await;
    rig.script([Fault::Fail(io::ErrorKind::Other)]);
    assert_eq!(rig.put(&[(1, 10)]).await, [Ok(())]);
    assert_eq!(rig.put(&[(2, 20), (3, 30)]).await, [Ok(()), Ok(())]);
    rig.backend.close().await.unwrap();
    let other = Rig::open_in(rig.folder, &["b"], 8 << 20).await;
    assert_eq!(other.get(&[1, 2, 3]).await, [Ok(Some(10)), Ok(Some(20)), Ok(Some(30))]);
}

/// Record 1 is in the folder `a`, and record 2 in `b`.
async fn on_two_drives() -> Rig {
    let rig = Rig::open_in(Arc::new(tempfile::tempdir().unwrap()), &["a", "b"], 8 << 20).await;
    assert_eq!(rig.put(&[(1, 10), (2, 20)]).await, [Ok(()), Ok(())]);
    assert!(rig.has_byte(10) && !rig.has_byte(20));
    rig
}

#[tokio::test]
async fn a_read_that_one_of_two_drives_fails_is_a_lost_record_and_no_failure_of_the_store() {
    let rig = on_two_drives().await;
    rig.script([Fault::Broken]);
    assert_eq!(rig.get(&[1, 2]).await, [Err(ErrorKind::Damaged), Ok(Some(20))]);
    // This one is the engine's own.
    rig.script([Fault::Fail(io::ErrorKind::Other)]);
    assert_eq!(rig.get(&[1]).await, [Err(ErrorKind::Io)]);
}

#[tokio::test]
async fn a_drive_that_hangs_holds_up_no_other_and_keeps_its_records_if_it_goes_on() {
    let rig = on_two_drives().await;
    let failed_folders = || rig.backend.metrics()[0].1;
    let (read, release) = rig.hold(|rig| async move { rig.get(&[1, 2]).await }).await;
    tokio::time::pause();
    assert_eq!(read.await.unwrap(), [Err(ErrorKind::Damaged), Ok(Some(20))]);
    tokio::time::resume();
    assert_eq!(rig.put(&[(3, 30)]).await, [Ok(())]);
    assert_eq!(rig.get(&[1, 2, 3]).await, [Ok(None), Ok(Some(20)), Ok(Some(30))]);
    assert!(failed_folders() == 1.0 && !rig.has_byte(30));
    assert!(rig.backend.wipe().await.unwrap_err().to_string().contains("does not answer"));

    release.send(()).unwrap();
    while failed_folders() > 0.0 {
        tokio::task::yield_now().await;
    }
    assert_eq!(rig.get(&[1]).await, [Ok(Some(10))]);
    rig.backend.wipe().await.unwrap();
}

#[tokio::test]
async fn a_drive_that_fails_costs_only_its_own_records_and_comes_back_empty() {
    let rig = on_two_drives().await;
    let is_table = |fd: &RawFd| {
        let path = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
        path.starts_with(rig.folder.path().join("a"))
            && path.extension().is_some_and(|it| it == "table")
    };
    // SAFETY: the store keeps it open, and this test only changes what it refers to.
    let mut table =
        ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd((0..4096).find(is_table).unwrap()) });
    let sound = table.try_clone().unwrap();
    rustix::io::dup2(io::pipe().unwrap().0, &mut table).unwrap();

    rig.backend.flush().await.unwrap_err();
    let keys = || [1, 2].map(|key| Key::new([key; 32])).to_vec();
    while rig.backend.contains(keys()).await != [Ok(None), Ok(Some(LEN))] {
        tokio::task::yield_now().await;
    }
    assert_eq!(rig.put(&[(3, 30)]).await, [Ok(())]);
    assert_eq!(rig.get(&[1, 2, 3]).await, [Ok(None), Ok(Some(20)), Ok(Some(30))]);
    rig.backend.flush().await.unwrap();
    rig.backend.wipe().await.unwrap_err();

    rustix::io::dup2(sound, &mut table).unwrap();
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(10)).await;
    tokio::time::resume();
    while rig.backend.wipe().await.is_err() {
        assert_eq!(rig.get(&[1]).await, [Ok(None)]);
    }
    assert!(!rig.has_byte(10));
    rig.backend.close().await.unwrap();
    let again = Rig::open_in(rig.folder, &["a", "b"], 8 << 20).await;
    assert_eq!(again.get(&[1, 2, 3]).await, [Ok(None), Ok(Some(20)), Ok(Some(30))]);
}

/// Room for one record and no more.
const SMALLER: u64 = 140 << 10;

#[tokio::test]
async fn a_shrink_waits_for_the_read_of_a_removed_record_while_other_calls_go_on() {
    let rig = Rig::new().await;
    rig.put(&[(1, 10), (2, 20)]).await;
    let (read, release) = rig.hold(|rig| async move { rig.get(&[2]).await }).await;
    rig.remove(2).await;
    let (resized, ()) = tokio::join!(biased; rig.backend.resize(SMALLER), async {
        assert_eq!(rig.get(&[1]).await, [Ok(Some(10))]);
        rig.backend.flush().await.unwrap();
        release.send(()).unwrap();
    });
    assert_eq!((resized, read.await.unwrap()), (Ok(()), vec![Ok(Some(20))]));
    let files = std::fs::read_dir(rig.folder.path().join("a")).unwrap();
    let lens = files.map(|file| file.unwrap().metadata().unwrap().len());
    assert!(lens.sum::<u64>() < 2 * LEN as u64);
    assert_eq!(rig.put(&[(3, 30)]).await, [Err(ErrorKind::Full)]);
}

#[tokio::test]
async fn a_shrink_counts_and_spares_a_record_that_is_being_written() {
    let rig = Rig::new().await;
    rig.put(&[(1, 10)]).await;
    let (put, release) = rig.hold(|rig| async move { rig.put(&[(2, 20)]).await }).await;
    assert_eq!(rig.backend.resize(SMALLER).await.unwrap_err().kind(), ErrorKind::Full);
    rig.remove(1).await;
    rig.backend.resize(SMALLER).await.unwrap();
    release.send(()).unwrap();
    assert_eq!(put.await.unwrap(), [Ok(())]);
    assert_eq!(rig.reopen().await.get(&[1, 2]).await, [Ok(None), Ok(Some(20))]);
}

#[tokio::test]
async fn a_wipe_waits_for_the_read_of_a_removed_record_and_spares_it() {
    let rig = Rig::new().await;
    rig.put(&[(1, 10), (2, 20)]).await;
    let (read, release) = rig.hold(|rig| async move { rig.get(&[1]).await }).await;
    rig.remove(1).await;
    rig.remove(2).await;
    rig.wipe_past(20, release).await;
    assert!(!rig.has_byte(10));
    assert_eq!(read.await.unwrap(), [Ok(Some(10))]);
}

#[tokio::test]
async fn a_wipe_waits_for_the_write_that_has_taken_a_removed_records_extent() {
    let rig = Rig::new().await;
    rig.put(&[(1, 10), (2, 20)]).await;
    rig.remove(1).await;
    let (put, release) = rig.hold(|rig| async move { rig.put(&[(3, 30)]).await }).await;
    rig.remove(2).await;
    rig.wipe_past(20, release).await;
    assert!(!rig.has_byte(10));
    assert_eq!((put.await.unwrap(), rig.get(&[3]).await), (vec![Ok(())], vec![Ok(Some(30))]));
}

#[tokio::test]
async fn a_wipe_erases_both_halves_of_an_extent_whose_write_has_failed() {
    let rig = Rig::new().await;
    rig.put(&[(1, 10), (2, 20)]).await;
    rig.remove(1).await;
    rig.script([Fault::Short]);
    assert_eq!(rig.put(&[(3, 30)]).await, [Err(ErrorKind::Io)]);
    assert!(rig.has_byte(10) && rig.has_byte(30));
    rig.backend.wipe().await.unwrap();
    assert!(!rig.has_byte(10) && !rig.has_byte(30));
    assert_eq!(rig.get(&[2]).await, [Ok(Some(20))]);
}
