//! The part of a store that moves payloads.

use std::{fs::File, path::Path, sync::Arc};

use kvrack_backend::{Info, Result, Segment, async_trait};

use crate::Batch;

/// Moves payloads between buffers and files.
///
/// When the store closes, the engine drops before the files do, on a thread that may block.
#[async_trait]
pub trait IoEngine: Send + Sync + 'static {
    /// Starts a batch's I/O, and never blocks the thread.
    ///
    /// The engine [adds](Batch::add) up what it moves, and holds the batch until all I/O on it has
    /// ended, even if the runtime shuts down. A transfer that is not moved whole has failed.
    async fn submit(&self, batch: Arc<Batch>);

    /// Whether I/O that hangs on one data file leaves that on the others alone. Only then can the
    /// store tell which drive it is.
    fn has_a_queue_for_each_file(&self) -> bool {
        false
    }

    /// Adds its own limits, abilities and notices, after every file is attached.
    fn describe(&self, _info: &mut Info) {}

    /// Prepares the data file of the folder at `path`. An error stops start-up.
    async fn attach(&self, _path: &Path, _file: &Arc<File>) -> Result<()> {
        Ok(())
    }

    /// See [`Backend::register`](kvrack_backend::Backend::register).
    async fn register(&self, _segment: Segment) -> Result<()> {
        Ok(())
    }

    /// See [`Backend::unregister`](kvrack_backend::Backend::unregister).
    async fn unregister(&self, _segment: u64) -> Result<()> {
        Ok(())
    }
}
