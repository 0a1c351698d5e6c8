//! Cuts a call's transfers into batches of pieces, and runs those on threads that may block.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    mem::{self, ManuallyDrop},
    path::Path,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use kvrack_backend::{
    Buffer, BufferMut, Error, ErrorKind, Info, Location, Result, Segment, async_trait,
};
use kvrack_lock::Mutex;
use kvrack_store::{IoEngine, Moved, Transfer, blocking};
use tokio::{
    sync::Semaphore,
    task::{JoinHandle, spawn_blocking},
};

use crate::{
    cufile::{CuFile, Direction, Handle, Piece, Status},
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

/// All that the pieces of a call point to. Each running job holds it, whatever becomes of the call.
struct Call<B> {
    transfers: Vec<Transfer<B>>,
    files: Vec<Arc<Handle>>,
    segments: Vec<Arc<Registration>>,
    /// The transfers that cuFile may still be moving.
    astray: Mutex<BTreeSet<usize>>,
}

impl<B> Call<B> {
    /// The buffers in order. One that has gone astray is kept for good, with all that it needs.
    fn take_buffers(&mut self) -> Vec<Option<B>> {
        let astray = mem::take(self.astray.get_mut());
        if !astray.is_empty() {
            mem::forget((self.files.clone(), self.segments.clone()));
        }
        let release = |(index, transfer)| {
            let transfer: ManuallyDrop<Transfer<B>> = ManuallyDrop::new(transfer);
            (!astray.contains(&index)).then(|| ManuallyDrop::into_inner(transfer).buffer)
        };
        self.transfers.drain(..).enumerate().map(release).collect()
    }
}

impl<B> Drop for Call<B> {
    fn drop(&mut self) {
        self.take_buffers();
    }
}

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

    /// `direction` is `Read` only if nothing else can reach the buffers.
    async fn run<B: Send + Sync + 'static>(
        &self,
        direction: Direction,
        transfers: Vec<Transfer<B>>,
        memory: fn(&B) -> (Location, NonNull<[u8]>),
    ) -> Vec<(Option<B>, io::Result<usize>)> {
        let files = self.files.lock().clone();
        let mut call = Call { transfers, files, segments: Vec::new(), astray: Mutex::default() };
        let (mut jobs, mut totals) = (Vec::new(), Vec::new());
        for (index, transfer) in call.transfers.iter().enumerate() {
            let (location, span) = memory(&transfer.buffer);
            let handle = call.files.iter().find(|it| Arc::ptr_eq(&it.file, &transfer.file));
            let Some(handle) = handle.filter(|_| transfer.len <= span.len()) else {
                totals.push(Err(io::Error::other("the transfer fits no file or no buffer")));
                continue;
            };
            let (start, len) = (span.expose_provenance().get(), transfer.len);
            let nearest = self.segments.lock().range(..=start).next_back().map(|it| it.1.clone());
            let segment = nearest.filter(|it| it.holds(location, &(start..start + len)));
            let base = segment.as_ref().map_or(start, |it| it.base());
            call.segments.extend(segment);
            let (file, file_offset, base_offset) = (handle.raw, transfer.offset, start - base);
            let whole = Piece { direction, file, file_offset, base, base_offset, len };
            self.cut(whole, location, index, &mut jobs);
            totals.push(Ok(0));
        }

        let (call, mut running) = (Arc::new(call), Vec::new());
        for Job { location, pieces, transfers, .. } in jobs {
            let turn = self.turns[direction as usize].clone().acquire_owned().await;
            let (cufile, idle, astray) =
                (self.cufile, self.idle_runners.clone(), self.astray.clone());
            let (call, own) = (call.clone(), transfers.clone());
            let task = spawn_blocking(move || {
                let _turn = turn;
                let found = idle.lock().extract_if(.., |it| it.location == location).next();
                let mut runner = found.map_or_else(|| BatchRunner::new(location), Ok)?;
                // SAFETY: the call holds the handles and the buffers and touches neither, for good
                // if they go astray. No two pieces overlap.
                let counts = unsafe { runner.run(&cufile, &pieces, &astray) };
                idle.lock().push(runner);
                counts?.map_err(|status| {
                    call.astray.lock().extend(own);
                    let message = format!("a batch was refused, so no more are used: {status}");
                    Error::new(ErrorKind::Io, message)
                })
            });
            running.push((transfers, task));
        }
        for (transfers, task) in running {
            let counts = joined(task).await.unwrap_or_else(|error| {
                transfers.iter().map(|_| Err(io::Error::other(error.clone()))).collect()
            });
            for (index, count) in transfers.into_iter().zip(counts) {
                if let Ok(total) = totals[index] {
                    totals[index] = count.map(|count| total + count);
                }
            }
        }
        let buffers = Arc::into_inner(call).into_iter().flat_map(|mut call| call.take_buffers());
        buffers.zip(totals).collect()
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
    async fn write(&self, transfers: Vec<Transfer<Buffer>>) -> Vec<io::Result<usize>> {
        let answers = self.run(Direction::Write, transfers, |it| (it.location(), it.span())).await;
        answers.into_iter().map(|(_, count)| count).collect()
    }

    async fn read(&self, transfers: Vec<Transfer<BufferMut>>) -> Moved<BufferMut> {
        let answers = self.run(Direction::Read, transfers, |it| (it.location(), it.span())).await;
        // A buffer is missing only beside an error.
        let answer =
            |(it, count): (Option<_>, _)| (it.unwrap_or_else(|| BufferMut::zeroed(1)), count);
        answers.into_iter().map(answer).collect()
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

async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await
        .map_err(|error| Error::new(ErrorKind::Internal, format!("calling cuFile: {error}")))?
}
