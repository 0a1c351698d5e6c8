//! Writes the server's lookups as a trace, for `kvrack plan`. It never holds a lookup up.

use std::{
    fs::{File, Permissions},
    hash::{BuildHasher, RandomState},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
    sync::{Once, mpsc},
    thread,
    time::{Duration, SystemTime},
};

use kvrack_backend::{Error, Result};
use kvrack_manager::Chain;
use rustix::fs::{OFlags, fcntl_setfl};
use serde::Serialize;
use tokio::sync::oneshot;

/// What one id of a trace stands for, whatever the engine's chunks.
const BLOCK_TOKENS: usize = 512;
const BACKLOG: usize = 1024;
const OWNER_ONLY: u32 = 0o600;
/// Many tools read JSON's numbers as floats, which have this many bits.
const ID_BITS: u32 = f64::MANTISSA_DIGITS;

#[derive(Serialize)]
struct Line {
    timestamp: u128,
    input_length: usize,
    output_length: usize,
    hash_ids: Vec<u64>,
}

enum Job {
    Write(Line),
    /// Answered once all before it is written.
    Mark(oneshot::Sender<()>),
}

pub(super) struct Recorder {
    jobs: mpsc::SyncSender<Job>,
    /// Its key is never stored, so a guessed prompt cannot be checked against an id.
    hasher: RandomState,
    behind: Once,
}

impl Recorder {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = open_trace(path).map_err(|error| {
            Error::config(format!(
                "server.record: {}: {error}; name a file that can be written",
                path.display()
            ))
        })?;
        let (jobs, inbox) = mpsc::sync_channel(BACKLOG);
        thread::Builder::new().name("kvrack-record".into()).spawn(move || {
            if let Err(error) = write_all(&file, inbox) {
                tracing::warn!("server.record: {error}; the trace ends here");
            }
        })?;
        Ok(Self { jobs, hasher: RandomState::new(), behind: Once::new() })
    }

    pub(super) fn note(&self, chain: &Chain) {
        let chunk_tokens = chain.namespace().chunk_tokens();
        let input_length = chain.len() * chunk_tokens;
        // A key covers all tokens before it, so that of a block's last chunk names the block.
        let ends = (1..=input_length / BLOCK_TOKENS)
            .map(|block| (block * BLOCK_TOKENS - 1) / chunk_tokens);
        let id = |chunk: usize| self.hasher.hash_one(chain.keys()[chunk]) >> (u64::BITS - ID_BITS);
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let line =
            Line { timestamp, input_length, output_length: 0, hash_ids: ends.map(id).collect() };
        if let Err(mpsc::TrySendError::Full(_)) = self.jobs.try_send(Job::Write(line)) {
            self.behind.call_once(|| {
                tracing::warn!("server.record: the file is too slow, so requests are left out")
            });
        }
    }

    /// Waits a moment for the lines that are queued.
    pub(super) async fn finish(&self) {
        let (mark, reached) = oneshot::channel();
        let _ = self.jobs.try_send(Job::Mark(mark));
        let _ = tokio::time::timeout(Duration::from_secs(1), reached).await;
    }
}

fn open_trace(path: &Path) -> io::Result<File> {
    // A pipe with no reader is refused, and not waited for. One with a slow reader is.
    let (mut options, no_wait) = (File::options(), OFlags::NONBLOCK.bits().cast_signed());
    let file =
        options.create(true).append(true).mode(OWNER_ONLY).custom_flags(no_wait).open(path)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    // What stands behind a link such as /dev/stdout is not the trace's own.
    if file.metadata()?.is_file()
        && !path.is_symlink()
        && let Err(error) = file.set_permissions(Permissions::from_mode(OWNER_ONLY))
    {
        tracing::warn!("server.record: others may read {path:?}: {error}; run `chmod 600` on it");
    }
    Ok(file)
}

fn write_all(mut file: &File, jobs: mpsc::Receiver<Job>) -> io::Result<()> {
    for job in jobs {
        let line = match job {
            Job::Write(line) => line,
            Job::Mark(reached) => {
                let _ = reached.send(());
                continue;
            }
        };
        let (mut text, len) = (serde_json::to_vec(&line)?, file.metadata()?.len());
        text.push(b'\n');
        // Half a line would make the whole trace unreadable.
        file.write_all(&text).inspect_err(|_| drop(file.set_len(len)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, Mode, fcntl_getfl, mkfifoat};

    use super::*;

    #[test]
    fn a_pipe_needs_a_reader_and_then_waits_for_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pipe");
        mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        assert!(open_trace(&path).is_err());
        let _reader = File::options().read(true).write(true).open(&path).unwrap();
        let flags = fcntl_getfl(open_trace(&path).unwrap()).unwrap();
        assert_eq!(flags & (OFlags::NONBLOCK | OFlags::APPEND), OFlags::APPEND);
    }

    #[test]
    fn a_file_that_others_could_read_becomes_the_owners_alone() {
        let old = tempfile::NamedTempFile::new().unwrap();
        old.as_file().set_permissions(Permissions::from_mode(0o644)).unwrap();
        let file = open_trace(old.path()).unwrap();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, OWNER_ONLY);
    }
}
