//! A backend around any other, which logs a line for each key of each call.
//!
//! It makes no pass over a payload. A put's checksum is in its header, and a get is judged by the
//! check that the manager makes anyway, which also reaches device memory. Only `read_back` reads.
#![forbid(unsafe_code)]

mod backend;
mod call;
mod line;
mod log;
mod read_back;
mod settings;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use kvrack_backend::{Backend, Error, Result, Storage};
use kvrack_log::Log;
use tokio::sync::Semaphore;

pub use self::settings::{AuditConfig, AuditStatus};
pub use self::{call::Call, line::Operation};
use self::{
    line::{Item, Outcome},
    log::AuditFile,
};

/// How long a close waits for the file.
const CLOSING_TIME: Duration = Duration::from_secs(2);

/// One tier's log, and its counts.
pub struct Audit {
    tier: String,
    config: AuditConfig,
    /// A bit for each operation that gets no lines.
    excluded: u32,
    log: Log<AuditFile>,
    closing_time: Duration,
    wrong_records: AtomicU64,
}

/// A backend under audit.
pub struct Audited {
    /// The backend itself.
    pub inner: Arc<dyn Backend>,
    storage: Storage,
    audit: Arc<Audit>,
    /// The bytes that reading back may take.
    scratch: Semaphore,
}

impl Audit {
    /// Opens the file, which may block. `timeout` is the tier's.
    pub fn open(tier: &str, config: &AuditConfig, timeout: Duration) -> Result<Self> {
        let path = &config.path;
        let log = log::open(path, tier).map_err(|error| {
            let fix = match error.raw_os_error() == Some(rustix::io::Errno::NXIO.raw_os_error()) {
                true => "name a file, or a FIFO whose reader has started",
                false => "name a file in a folder that exists and that this user can write to",
            };
            Error::config(format!("audit.path: {path:?} cannot be opened: {error}; {fix}"))
        })?;
        let is_excluded = |it: &Operation| config.exclude.iter().any(|name| name == it.name());
        let excluded = Operation::calls().filter(is_excluded);
        Ok(Self {
            tier: tier.into(),
            config: config.clone(),
            excluded: excluded.map(|operation| 1 << operation as u32).sum(),
            log,
            closing_time: CLOSING_TIME.min(timeout / 2),
            wrong_records: AtomicU64::new(0),
        })
    }

    /// Blocks until the file has every line. Those that it has not taken in time are lost.
    fn drain(&self) {
        self.log.flush(self.closing_time);
        self.log.discard();
        if let (_, lost @ 1..) = self.log.counts() {
            tracing::warn!("tier {:?}: its audit has lost {lost} lines in all", self.tier);
        }
    }

    fn logs(&self, operation: Operation) -> bool {
        self.excluded & (1 << operation as u32) == 0
    }

    /// Reports bytes that are not those which the backend was given.
    fn accuse(&self, item: &mut Item, error: &Error) {
        item.fail(Outcome::WrongBytes, error);
        let count = self.wrong_records.fetch_add(1, Relaxed) + 1;
        // A backend that spoils every record must not flood the warnings.
        if count.is_power_of_two() {
            let tier = &self.tier;
            tracing::warn!("tier {tier:?} gave wrong bytes, {count} records so far: {error}");
        }
    }
}

impl Audited {
    /// Its counts so far.
    pub fn status(&self) -> AuditStatus {
        let (lines, lost_lines) = self.audit.log.counts();
        let path = self.audit.config.path.display().to_string();
        AuditStatus {
            path,
            lines,
            lost_lines,
            wrong_chunks: self.audit.wrong_records.load(Relaxed),
        }
    }
}
