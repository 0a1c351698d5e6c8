//! Writes the server's lookups as a trace, for `kvrack plan`. It never holds a lookup up.

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, Write},
    path::Path,
    sync::{Arc, Once},
    time::{Duration, SystemTime},
};

use kvrack_backend::{Error, Result};
use kvrack_log::{Log, LogFile, Sink};
use kvrack_manager::Chain;
use serde::Serialize;

/// What one id of a trace stands for, whatever the engine's chunks.
const BLOCK_TOKENS: usize = 512;
/// Many tools read JSON's numbers as floats, which have this many bits.
const ID_BITS: u32 = f64::MANTISSA_DIGITS;

#[derive(Serialize)]
struct Line {
    timestamp: u128,
    input_length: usize,
    output_length: usize,
    hash_ids: Vec<u64>,
}

struct Trace(LogFile);

impl Sink for Trace {
    type Line = Line;
    const MAX_LINES: usize = 1024;

    fn write(&mut self, lines: &[Line]) -> io::Result<usize> {
        self.0.write(lines, |line, text| {
            serde_json::to_writer(&mut *text, line)?;
            writeln!(text)
        })
    }
}

pub(super) struct Recorder {
    log: Arc<Log<Trace>>,
    /// Its key is never stored, so a guessed prompt cannot be checked against an id.
    hasher: RandomState,
    behind: Once,
}

impl Recorder {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = LogFile::open(path).map_err(|error| {
            Error::config(format!(
                "server.record: {}: {error}; name a file that can be written",
                path.display()
            ))
        })?;
        let log = Arc::new(Log::start("server.record: the trace".into(), Trace(file))?);
        Ok(Self { log, hasher: RandomState::new(), behind: Once::new() })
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
        if !self.log.push([line]) {
            self.behind.call_once(|| {
                tracing::warn!("server.record: the file is too slow, so requests are left out")
            });
        }
    }

    /// Waits a moment for the lines that are queued.
    pub(super) async fn finish(&self) {
        let log = self.log.clone();
        let _ = tokio::task::spawn_blocking(move || log.flush(Duration::from_secs(1))).await;
    }
}
