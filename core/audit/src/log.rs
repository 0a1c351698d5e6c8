//! Where one tier's lines go.

use std::{
    io,
    path::Path,
    time::{Duration, SystemTime},
};

use kvrack_log::{Log, LogFile, Sink};

use super::line::{Item, Line, Operation, Outcome, Printer};

pub(super) struct AuditFile {
    tier: String,
    file: LogFile,
    printer: Printer,
}

pub(super) fn open(path: &Path, tier: &str) -> io::Result<Log<AuditFile>> {
    let (file, printer) = (LogFile::open(path)?, Printer::new(serde_json::to_string(tier)?));
    Log::start(format!("tier {tier:?}: its audit"), AuditFile { tier: tier.into(), file, printer })
}

impl Sink for AuditFile {
    type Line = Line;
    const MAX_LINES: usize = 1 << 16;
    const LINGER: Duration = Duration::from_millis(100);

    fn write(&mut self, lines: &[Line]) -> io::Result<usize> {
        self.file.write(lines, |line, text| self.printer.print(line, text))
    }

    fn report_loss(&mut self, count: u64) -> io::Result<()> {
        let item = Item { count: Some(count), outcome: Outcome::Error, ..Item::default() };
        let (time, latency) = (SystemTime::now(), Duration::ZERO);
        self.write(&[Line { time, operation: Operation::Lost, latency, item }])?;
        tracing::warn!("tier {:?}: its audit has lost {count} lines", self.tier);
        Ok(())
    }
}
