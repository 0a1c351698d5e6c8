//! The engine: a queue for each folder, since one thread cannot keep several NVMe drives busy, and a
//! drive that hangs would fill a queue that they shared.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, RawFd},
    path::Path,
    sync::Arc,
};

use kvrack_backend::{Error, Result, async_trait};
use kvrack_lock::RwLock;
use kvrack_store::{Batch, IoEngine};

use super::{
    piece::{Piece, cut},
    ring::Ring,
    threads::Threads,
};

enum Queue {
    Ring(Ring),
    Threads(Threads),
}

pub(crate) struct Engine {
    uses_rings: bool,
    /// By the descriptor of the folder's data file.
    queues: RwLock<Vec<(RawFd, Queue)>>,
}

impl Engine {
    /// Fails where the kernel or a sandbox refuses io_uring.
    pub(crate) async fn with_rings() -> io::Result<Self> {
        Ring::start().await.map(|_| Self { uses_rings: true, queues: RwLock::default() })
    }

    pub(crate) fn with_threads() -> Self {
        Self { uses_rings: false, queues: RwLock::default() }
    }
}

#[async_trait]
impl IoEngine for Engine {
    fn has_a_queue_for_each_file(&self) -> bool {
        true
    }

    async fn attach(&self, path: &Path, file: &Arc<File>) -> Result<()> {
        let queue = match self.uses_rings {
            true => Ring::start().await.map(Queue::Ring),
            false => Threads::start().map(Queue::Threads),
        };
        let blame = |error| Error::from(error).context("starting its I/O").context(path.display());
        self.queues.write().push((file.as_raw_fd(), queue.map_err(blame)?));
        Ok(())
    }

    async fn submit(&self, batch: Arc<Batch>) {
        let mut rest = cut(batch);
        for (fd, queue) in &*self.queues.read() {
            let pieces: Vec<Piece> = rest.extract_if(.., |piece| piece.fd() == *fd).collect();
            match queue {
                _ if pieces.is_empty() => {}
                Queue::Ring(ring) => ring.submit(pieces),
                Queue::Threads(threads) => threads.submit(pieces),
            }
        }
    }
}
