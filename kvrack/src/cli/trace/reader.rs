//! Streams a trace, so that its length costs no memory.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    mem,
    path::Path,
};

use kvrack_backend::{Error, Result};

use super::{Request, blocks::Blocks, line, sequence::Sequence};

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
    blocks: Blocks,
    has_begun: bool,
    /// It reads on from the first line, if that shows that the trace is not one request a line.
    sequence: Option<Sequence>,
}

impl Reader {
    /// Opens a file, or standard input for `-`.
    pub(super) fn open(path: &Path, command: &'static str, blocks: Blocks) -> Result<Self> {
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
        Ok(Self {
            command,
            name,
            input,
            size,
            offset: 0,
            line_number: 0,
            line,
            blocks,
            has_begun: false,
            sequence: None,
        })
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
        Ok(length > 0)
    }

    /// Leaves the next request's text in `line`, and says whether there was one.
    fn read_text(&mut self) -> Result<bool> {
        loop {
            if let Some(sequence) = &mut self.sequence {
                return sequence.read(&mut self.input, &mut self.line, MAX_LINE);
            }
            if !self.read_line()? {
                return Ok(false);
            }
            let text = unmarked(&self.line).trim_ascii();
            if !self.has_begun && (text.starts_with(b"[") || text == b"{") {
                self.read_again_as_sequence();
                continue;
            }
            let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
            if line.strip_suffix(b"\r").unwrap_or(line).len() > MAX_LINE {
                return Err(Error::input("over the limit of 16 MiB; write one request a line"));
            }
            if !text.is_empty() {
                self.has_begun = true;
                return Ok(true);
            }
        }
    }

    fn read_again_as_sequence(&mut self) {
        let start = Cursor::new(unmarked(&self.line).to_vec());
        self.offset -= start.get_ref().len() as u64;
        let rest = mem::replace(&mut self.input, BufReader::new(Box::new(io::empty())));
        self.input = BufReader::new(Box::new(start.chain(rest)));
        self.sequence = Some(Sequence::new(self.line_number));
    }

    fn read_request(&mut self) -> Result<Option<Request>> {
        if !self.read_text()? {
            return Ok(None);
        }
        let request = line::parse(unmarked(&self.line).trim_ascii(), self.blocks)?;
        let offset = self.offset + self.sequence.as_ref().map_or(0, |it| it.offset);
        Ok(Some(Request { read: self.size.map(|size| offset as f64 / size as f64), ..request }))
    }

    fn place(&self) -> String {
        match &self.sequence {
            Some(Sequence { line_number, request_number, .. }) => {
                format!("{}: line {line_number}: request {request_number}", self.name)
            }
            None => format!("{}: line {}", self.name, self.line_number),
        }
    }
}

impl Iterator for Reader {
    type Item = Result<Request>;

    fn next(&mut self) -> Option<Result<Request>> {
        self.read_request().map_err(|error| error.context(self.place())).transpose()
    }
}

/// Joined files have a byte-order mark wherever one of them began.
fn unmarked(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)
}

fn unreadable(error: &io::Error) -> Error {
    Error::input(format!("cannot be read: {error}; give a trace file, or - for standard input"))
}
