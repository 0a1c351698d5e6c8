//! Streams a trace, so that its length costs no memory.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use kvrack_backend::{Error, Result};

use super::{CHUNK_TOKENS, Request, line};
use crate::cli::output;

const MAX_LINE: usize = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What a file that is not plain text starts with, and the command that makes text of it.
const PACKED: [(&[u8], &str); 6] = [
    (b"\xfd7zXZ", "xz -dc"),
    (b"\x1f\x8b", "gzip -dc"),
    (b"\x28\xb5\x2f\xfd", "zstd -dc"),
    (b"BZh", "bzip2 -dc"),
    (b"\xff\xfe", "iconv -f UTF-16 -t UTF-8"),
    (b"\xfe\xff", "iconv -f UTF-16 -t UTF-8"),
];

/// The requests of a trace. Stop at the first error.
pub(super) struct Reader {
    command: &'static str,
    name: String,
    input: BufReader<Box<dyn Read + Send>>,
    size: Option<u64>,
    offset: u64,
    line_number: u64,
    line: Vec<u8>,
    has_warned: bool,
}

impl Reader {
    /// Opens a file, or standard input for `-`.
    pub(super) fn open(path: &Path, command: &'static str) -> Result<Self> {
        let (name, input, size): (_, Box<dyn Read + Send>, _) = if path == Path::new("-") {
            ("standard input".to_owned(), Box::new(io::stdin()), None)
        } else {
            let name = path.display().to_string();
            let file = File::open(path).map_err(|error| unreadable(&error).context(&name))?;
            let metadata = file.metadata()?;
            if metadata.is_dir() {
                return Err(unreadable(&io::ErrorKind::IsADirectory.into()).context(name));
            }
            (name, Box::new(file), Some(metadata.len()).filter(|size| *size > 0))
        };
        let (input, line) = (BufReader::with_capacity(64 << 10, input), Vec::new());
        Ok(Self { command, name, input, size, offset: 0, line_number: 0, line, has_warned: false })
    }

    /// Reads the next line, and says whether there was one.
    fn read_line(&mut self) -> Result<bool> {
        self.line.clear();
        self.line_number += 1;
        let mut input = (&mut self.input).take((MAX_LINE + "\r\n".len()) as u64);
        let length = input.read_until(b'\n', &mut self.line).map_err(|error| unreadable(&error))?;
        self.offset += length as u64;

        let packed = PACKED.iter().find(|(magic, _)| self.line.starts_with(magic));
        if let Some((_, unpack)) = packed {
            let fix = format!("pipe it in: {unpack} TRACE | kvrack {} -", self.command);
            return Err(Error::input(format!("not UTF-8 text; {fix}")));
        }
        let text = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        if text.strip_suffix(b"\r").unwrap_or(text).len() > MAX_LINE {
            return Err(Error::input("over the limit of 16 MiB; write one request a line"));
        }
        Ok(length > 0)
    }

    fn read_request(&mut self) -> Result<Option<Request>> {
        while self.read_line()? {
            // Joined files have a mark wherever one of them began.
            let text = self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line).trim_ascii();
            if text.is_empty() {
                continue;
            }
            let line = line::parse(text)?;
            if line.has_spare_ids && !std::mem::replace(&mut self.has_warned, true) {
                output::note(format_args!(
                    "warning: {}: hash_ids past input_length are left out; \
                     each id must stand for {CHUNK_TOKENS} tokens",
                    self.place()
                ));
            }
            let read = self.size.map(|size| self.offset as f64 / size as f64);
            return Ok(Some(Request { read, ..line.request }));
        }
        Ok(None)
    }

    fn place(&self) -> String {
        format!("{}: line {}", self.name, self.line_number)
    }
}

impl Iterator for Reader {
    type Item = Result<Request>;

    fn next(&mut self) -> Option<Result<Request>> {
        self.read_request().map_err(|error| error.context(self.place())).transpose()
    }
}

fn unreadable(error: &io::Error) -> Error {
    Error::input(format!("cannot be read: {error}; give a trace file, or - for standard input"))
}
