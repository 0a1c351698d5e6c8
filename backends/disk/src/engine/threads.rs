//! The queue that needs no io_uring: threads that each make one blocking call at a time.

use std::{
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use kvrack_lock::Mutex;
use kvrack_store::Direction;

use super::piece::Piece;

/// Threads for each direction.
const DEPTH: usize = 8;

/// Reads have threads of their own, so that they never wait behind a backlog of writes.
pub(super) struct Threads {
    reads: Crew,
    writes: Crew,
}

impl Threads {
    pub(super) fn start() -> io::Result<Self> {
        Ok(Self { reads: Crew::start("kvrack-read")?, writes: Crew::start("kvrack-write")? })
    }

    pub(super) fn submit(&self, pieces: Vec<Piece>) {
        for piece in pieces {
            let crew = match piece.direction() {
                Direction::Read => &self.reads,
                Direction::Write => &self.writes,
            };
            // The threads outlive the sender.
            let _ = crew.sender.send(piece);
        }
    }
}

/// Dropping the sender ends the threads, so it comes first.
struct Crew {
    sender: mpsc::Sender<Piece>,
    threads: Vec<Joined>,
}

impl Crew {
    fn start(name: &str) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let (mut crew, receiver) =
            (Self { sender, threads: Vec::new() }, Arc::new(Mutex::new(receiver)));
        for _ in 0..DEPTH {
            let receiver = receiver.clone();
            let pieces = std::iter::from_fn(move || receiver.lock().recv().ok());
            crew.threads.push(Joined::spawn(name, || pieces.for_each(run))?);
        }
        Ok(crew)
    }
}

fn run(piece: Piece) {
    let mut rest = Some(piece);
    while let Some(mut piece) = rest {
        let outcome = piece.call();
        rest = piece.advance(outcome);
    }
}

/// A thread that is waited for when this is dropped.
pub(super) struct Joined(Option<JoinHandle<()>>);

impl Joined {
    pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Ok(Self(Some(thread::Builder::new().name(name.to_owned()).spawn(work)?)))
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        // Waking a task of a runtime that is gone drops it, and its engine, on the engine's thread.
        if let Some(other) = self.0.take().filter(|it| it.thread().id() != thread::current().id()) {
            let _ = other.join();
        }
    }
}
