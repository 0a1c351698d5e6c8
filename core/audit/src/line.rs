//! One line of the log, and its JSON.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::{Duration, SystemTime},
};

use kvrack_backend::{Error, Key};
use strum::{IntoStaticStr, VariantArray};

/// Even if each needs an escape, a line stays within the 4096 bytes that a pipe takes whole.
const MAX_ERROR_CHARS: usize = 400;

/// What a line is about.
#[derive(Clone, Copy, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Operation {
    Put,
    ReadBack,
    Get,
    Peek,
    Borrow,
    Hint,
    Contains,
    Remove,
    Touch,
    Scan,
    Purge,
    Dropped,
    Register,
    Unregister,
    Resize,
    Flush,
    Wipe,
    Close,
    /// No call, but the log's own account of lines that are missing.
    Lost,
}

impl Operation {
    /// Those that a config may leave out.
    pub fn calls() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied().filter(|operation| *operation != Self::Lost)
    }

    /// As a line and a config spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Outcome {
    Ok,
    Miss,
    Error,
    /// The backend claimed success, and the bytes are not those that it was given.
    WrongBytes,
    /// The call panicked, was dropped, or gave too few results.
    #[default]
    Unanswered,
}

/// What a call did with one key.
#[derive(Default)]
pub(super) struct Item {
    pub(super) key: Option<Key>,
    pub(super) size: Option<usize>,
    pub(super) checksum: Option<u64>,
    pub(super) count: Option<u64>,
    pub(super) outcome: Outcome,
    pub(super) error: Option<Box<str>>,
}

impl Item {
    pub(super) fn of(key: Key) -> Self {
        Self { key: Some(key), ..Self::default() }
    }

    pub(super) fn found(&mut self, size: Option<usize>) {
        (self.size, self.outcome) = (size, size.map_or(Outcome::Miss, |_| Outcome::Ok));
    }

    pub(super) fn fail(&mut self, outcome: Outcome, error: &Error) {
        let text: String = error.to_string().chars().take(MAX_ERROR_CHARS).collect();
        (self.outcome, self.error) = (outcome, Some(text.into()));
    }
}

pub(super) struct Line {
    /// When the call began.
    pub(super) time: SystemTime,
    pub(super) operation: Operation,
    pub(super) latency: Duration,
    pub(super) item: Item,
}

/// Makes one tier's JSON. This is most of what an audit costs, so it is spelt out.
pub(super) struct Printer {
    /// As JSON.
    tier: String,
    /// The second of the last line, and its date and time, which most lines share.
    second: Option<u64>,
    date: String,
}

impl Printer {
    pub(super) fn new(tier: String) -> Self {
        Self { tier, second: None, date: String::new() }
    }

    fn time(&mut self, time: SystemTime, out: &mut Vec<u8>) {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        if self.second.replace(since.as_secs()) != Some(since.as_secs()) {
            self.date.clear();
            let date = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since);
            // It fails only after the year 9999.
            let _ = write!(self.date, "{date}");
        }
        out.extend(self.date.trim_end_matches('Z').as_bytes());
        let digit = |place| b'0' + (since.subsec_micros() / place % 10) as u8;
        out.push(b'.');
        out.extend([100_000, 10_000, 1000, 100, 10, 1].map(digit));
        out.push(b'Z');
    }

    pub(super) fn print(&mut self, line: &Line, out: &mut Vec<u8>) -> io::Result<()> {
        let Line { time, operation, latency, item } = line;
        out.extend(br#"{"time":""#);
        self.time(*time, out);
        out.extend(br#"","tier":"#);
        out.extend(self.tier.as_bytes());
        out.extend(br#","operation":""#);
        out.extend(operation.name().as_bytes());
        out.extend(br#"","key":"#);
        hex(item.key.as_ref().map(Key::as_bytes), out);
        out.extend(br#","size":"#);
        serde_json::to_writer(&mut *out, &item.size)?;
        out.extend(br#","outcome":""#);
        out.extend(<&str>::from(item.outcome).as_bytes());
        out.extend(br#"","latency_ns":"#);
        serde_json::to_writer(&mut *out, &(latency.as_nanos() as u64))?;
        out.extend(br#","checksum":"#);
        hex(item.checksum.map(u64::to_be_bytes).as_ref(), out);
        if let Some(count) = item.count {
            write!(out, r#","count":{count}"#)?;
        }
        if let Some(error) = &item.error {
            out.extend(br#","error":"#);
            serde_json::to_writer(&mut *out, error)?;
        }
        out.write_all(b"}\n")
    }
}

fn hex<const N: usize>(bytes: Option<&[u8; N]>, out: &mut Vec<u8>) {
    let Some(bytes) = bytes else { return out.extend(b"null") };
    let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
    out.push(b'"');
    out.extend(bytes.map(|byte| [digit(byte >> 4), digit(byte & 15)]).as_flattened());
    out.push(b'"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_rfc_3339_within_a_second_and_across_one() {
        let mut printer = Printer::new(String::new());
        for micros in [0, 7, 999_999, 1_000_000, 1_700_000_000_123_456, 20] {
            let (time, mut out) = (SystemTime::UNIX_EPOCH + Duration::from_micros(micros), vec![]);
            printer.time(time, &mut out);
            assert_eq!(out, humantime::format_rfc3339_micros(time).to_string().as_bytes());
        }
    }
}
