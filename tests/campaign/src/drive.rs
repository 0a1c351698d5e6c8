//! A drive with a volatile write cache, served as one file through FUSE.
//!
//! A loop device passes a file system's writes on to that file, and its cache flushes as `fsync`.
//! So the drive knows just what a real one could lose, whichever way kvrack wrote it.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use fuser::{
    BackgroundSession, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, LockOwner,
    OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen, ReplyWrite, Request, WriteFlags,
};
use kvrack_lock::Mutex;

use crate::{Result, until, volume::SIZE};

/// What is written whole or not at all.
const SECTOR: usize = 512;
const KEPT: usize = 0;
const TORN: usize = 2;

pub(crate) struct Drive {
    path: PathBuf,
    media: Arc<Mutex<Media>>,
    _session: BackgroundSession,
}

#[derive(Default)]
struct Media {
    /// What reads see.
    cached: Vec<u8>,
    /// What outlasts a cut.
    durable: Vec<u8>,
    /// The writes since the last flush, each with its offset.
    unsynced: Vec<(usize, Vec<u8>)>,
    power: Power,
    /// How many writes the cuts have kept, dropped and torn.
    fates: [u64; 3],
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Power {
    #[default]
    On,
    Failing,
    /// The drive goes on answering, so that its file system can be unmounted, but nothing lasts.
    Off,
}

impl Media {
    /// If the power is failing, each write is kept, dropped or torn.
    fn flush(&mut self) {
        for (at, bytes) in self.unsynced.drain(..) {
            let fate = match self.power {
                Power::On => KEPT,
                Power::Failing => fastrand::usize(..self.fates.len()),
                Power::Off => continue,
            };
            self.fates[fate] += u64::from(self.power == Power::Failing);
            for (old, new) in self.durable[at..].chunks_mut(SECTOR).zip(bytes.chunks(SECTOR)) {
                if fate == KEPT || fate == TORN && fastrand::bool() {
                    old[..new.len()].copy_from_slice(new);
                }
            }
        }
        if self.power == Power::Failing {
            self.power = Power::Off;
        }
    }
}

impl Drive {
    pub(crate) fn new(path: PathBuf) -> Result<Self> {
        let media = Media { cached: vec![0; SIZE], durable: vec![0; SIZE], ..Media::default() };
        let media = Arc::new(Mutex::new(media));
        File::create(&path)?;
        let session = fuser::spawn_mount(Image(media.clone()), &path, &fuser::Config::default());
        let _session = session.map_err(|error| format!("cannot mount through FUSE: {error}"))?;
        Ok(Self { path, media, _session })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The power goes during the next flush, when the most writes are at stake.
    pub(crate) async fn cut_power(&self) -> Result {
        self.media.lock().power = Power::Failing;
        until("a flush of the drive", async || Ok(self.media.lock().power == Power::Off)).await
    }

    pub(crate) fn restore_power(&self) {
        let Media { cached, durable, unsynced, power, .. } = &mut *self.media.lock();
        cached.copy_from_slice(durable);
        unsynced.clear();
        *power = Power::On;
    }

    pub(crate) fn fates(&self) -> [u64; 3] {
        self.media.lock().fates
    }
}

struct Image(Arc<Mutex<Media>>);

impl Filesystem for Image {
    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let attr = FileAttr {
            ino,
            size: SIZE as u64,
            blocks: (SIZE / SECTOR) as u64,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::RegularFile,
            perm: 0o600,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(3600), &attr);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        at: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let [start, end] = [at, at + u64::from(len)].map(|it| SIZE.min(it as usize));
        reply.data(&self.0.lock().cached[start..end]);
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        at: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let mut media = self.0.lock();
        media.cached[at as usize..][..bytes.len()].copy_from_slice(bytes);
        media.unsynced.push((at as usize, bytes.to_vec()));
        reply.written(bytes.len() as u32);
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.0.lock().flush();
        reply.ok();
    }
}
