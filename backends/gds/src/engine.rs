//! Cuts a call's transfers into batches of pieces, and runs those on threads that may block.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    fs::File,
    io, mem,
    path::Path,
    sync::{Arc, OnceLock},
};

use kvrack_backend::{Error, ErrorKind, Info, Location, Result, Segment, async_trait};
use kvrack_lock::Mutex;
use kvrack_store::{Batch, IoEngine, blocking};
use tokio::{sync::Semaphore, task::spawn_blocking};

use crate::{
    cufile::{CuFile, Handle, Piece, Status},
    runner::BatchRunner,
    segments::Registration,
};

/// Batches in flight in each direction. Reads never wait behind a backlog of writes.
const DEPTH: usize = 4;

pub(crate) struct Engine {
    cufile: CuFile,
    turns: [Arc<Semaphore>; 2],
    idle_runners: Arc<Mutex<Vec<BatchRunner>>>,
    /// Why a batch has gone astray, if one has.
    astray: Arc<OnceLock<Status>>,
    /// By their addresses, which is all that a plugin knows of a buffer.
    segments: Mutex<BTreeMap<usize, Arc<Registration>>>,
    files: Mutex<Vec<Arc<Handle>>>,
}

/// The pieces of one batch, and the transfer that each belongs to.
struct Job {
    location: Location,
    pieces: Vec<Piece>,
    transfers: Vec<usize>,
    bytes: usize,
}

/// The files and the segments that a call's pieces name. Each running job holds them.
type Registered = Arc<(Vec<Arc<Handle>>, Vec<Arc<Registration>>)>;

impl Engine {
    pub(crate) fn new(cufile: CuFile) -> Self {
        Self {
            cufile,
            turns: [(); 2].map(|()| Arc::new(Semaphore::new(DEPTH))),
            idle_runners: Arc::default(),
            astray: Arc::default(),
            segments: Mutex::default(),
            files: Mutex::default(),
        }
    }

    /// The jobs that move a call's transfers.
    fn plan(&self, batch: &Batch) -> (Vec<Job>, Registered) {
        let (direction, files) = (batch.direction(), self.files.lock().clone());
        let (mut jobs, mut segments) = (Vec::new(), Vec::new());
        for (index, transfer) in batch.transfers().iter().enumerate() {
            let (location, span) = transfer.buffer.memory();
            let handle = files.iter().find(|it| Arc::ptr_eq(&it.file, &transfer.file));
            let Some(handle) = handle.filter(|_| transfer.len <= span.len()) else {
                batch.add(index, Err(io::Error::other("the transfer fits no file or no buffer")));
                continue;
            };
            let (start, len) = (span.expose_provenance().get(), transfer.len);
            let nearest = self.segments.lock().range(..=start).next_back().map(|it| it.1.clone());
            let segment = nearest.filter(|it| it.holds(location, &(start..start + len)));
            let base = segment.as_ref().map_or(start, |it| it.base());
            segments.extend(segment);
            let (file, file_offset, base_offset) = (handle.raw, transfer.offset, start - base);
            let whole = Piece { direction, file, file_offset, base, base_offset, len };
            self.cut(whole, location, index, &mut jobs);
        }
        (jobs, Arc::new((files, segments)))
    }

    /// In compatibility mode a batch runs on one thread, so a job also ends at a piece's worth.
    fn cut(&self, whole: Piece, location: Location, transfer: usize, jobs: &mut Vec<Job>) {
        let CuFile { max_batch, max_piece, .. } = self.cufile;
        for done in (0..whole.len).step_by(max_piece) {
            let has_room = |job: &mut Job| {
                job.location == location && job.pieces.len() < max_batch && job.bytes < max_piece
            };
            let empty = Job { location, pieces: Vec::new(), transfers: Vec::new(), bytes: 0 };
            let mut job = jobs.pop_if(has_room).unwrap_or(empty);
            let len = max_piece.min(whole.len - done);
            job.pieces.push(Piece {
                file_offset: whole.file_offset + done as u64,
                base_offset: whole.base_offset + done,
                len,
                ..whole
            });
            job.transfers.push(transfer);
            job.bytes += len;
            jobs.push(job);
        }
    }
}

#[async_trait]
impl IoEngine for Engine {
    async fn submit(&self, batch: Arc<Batch>) {
        let ((jobs, registered), mut running) = (self.plan(&batch), Vec::new());
        for Job { location, pieces, transfers, .. } in jobs {
            let turn = self.turns[batch.direction() as usize].clone().acquire_owned().await;
            let (cufile, idle, astray) =
                (self.cufile, self.idle_runners.clone(), self.astray.clone());
            let (batch, registered, own) = (batch.clone(), registered.clone(), transfers.clone());
            let task = spawn_blocking(move || {
                let _turn = turn;
                let found = idle.lock().extract_if(.., |it| it.location == location).next();
                let mut runner = found.map_or_else(|| BatchRunner::new(location), Ok)?;
                // SAFETY: this holds the handles and the buffers and touches neither, for good if
                // they go astray. No two pieces overlap.
                let counts = unsafe { runner.run(&cufile, &pieces, &astray) };
                idle.lock().push(runner);
                counts?.map_err(|status| {
                    batch.abandon(&own);
                    mem::forget(registered);
                    let message = format!("a batch was refused, so no more are used: {status}");
                    Error::new(ErrorKind::Io, message)
                })
            });
            running.push((transfers, task));
        }
        for (transfers, task) in running {
            let lost = |error| Error::new(ErrorKind::Internal, format!("calling cuFile: {error}"));
            let counts = task.await.map_err(lost).flatten().unwrap_or_else(|error| {
                transfers.iter().map(|_| Err(io::Error::other(error.clone()))).collect()
            });
            transfers.into_iter().zip(counts).for_each(|(index, count)| batch.add(index, count));
        }
    }

    fn describe(&self, info: &mut Info) {
        info.registers_segments = true;
        info.takes_device_buffers = true;
    }

    async fn attach(&self, path: &Path, file: &Arc<File>) -> Result<()> {
        let (cufile, file) = (self.cufile, file.clone());
        let handle = blocking(move || cufile.register_file(file)).await;
        let handle = handle.map_err(|it| it.context(path.display()).context("options.path"))?;
        self.files.lock().push(Arc::new(handle));
        Ok(())
    }

    async fn register(&self, segment: Segment) -> Result<()> {
        let cufile = self.cufile;
        let registration = blocking(move || Registration::new(cufile, segment)).await?;
        self.segments.lock().insert(registration.base(), Arc::new(registration));
        Ok(())
    }

    async fn unregister(&self, id: u64) -> Result<()> {
        let found = self.segments.lock().extract_if(.., |_, it| it.segment.id() == id).next();
        blocking(move || drop(found)).await;
        Ok(())
    }
}
