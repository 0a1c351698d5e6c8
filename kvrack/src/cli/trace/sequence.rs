//! Cuts the requests out of JSON whose lines mean nothing: an array, or indented objects.

use std::io::{self, BufRead, Read};

use kvrack_backend::{Error, Result};
use serde::{Deserialize, de::IgnoredAny};

pub(super) struct Sequence {
    /// The lines that have ended so far.
    newlines: u64,
    /// The line on which the latest request begins.
    pub(super) line_number: u64,
    pub(super) request_number: u64,
    /// The bytes that have been read.
    pub(super) offset: u64,
    is_in_array: bool,
}

impl Sequence {
    /// It starts on this line of the file.
    pub(super) fn new(line_number: u64) -> Self {
        Self {
            newlines: line_number - 1,
            line_number,
            request_number: 0,
            offset: 0,
            is_in_array: false,
        }
    }

    /// Puts the next request's text of at most `limit` bytes in `text`, and says if there was one.
    pub(super) fn read(
        &mut self,
        input: &mut impl BufRead,
        text: &mut Vec<u8>,
        limit: usize,
    ) -> Result<bool> {
        self.request_number += 1;
        let next = self.skip_separators(input);
        self.line_number = self.newlines + 1;
        match next? {
            Some(b'{') => {}
            Some(_) => return Err(Error::input("not a JSON object; write one for each request")),
            None if self.is_in_array => {
                return Err(Error::input("the array is cut short; end it with ]"));
            }
            None => return Ok(false),
        }
        text.clear();
        let copying = Copying { input: input.take(limit as u64), text };
        let skipped = IgnoredAny::deserialize(&mut serde_json::Deserializer::from_reader(copying));
        self.newlines += text.iter().filter(|byte| **byte == b'\n').count() as u64;
        self.offset += text.len() as u64;
        match skipped {
            Ok(_) => Ok(true),
            Err(_) if text.len() == limit => Err(Error::input("over the limit of 16 MiB")),
            Err(error) if error.is_eof() => Err(Error::input("the request is cut short")),
            Err(error) => {
                self.line_number += error.line().saturating_sub(1) as u64;
                let message = error.to_string();
                let problem = message.split(" at line ").next().unwrap_or_default();
                Err(Error::input(format!("not JSON: {problem}")))
            }
        }
    }

    /// The first byte that does not belong between two requests, which stays unread.
    fn skip_separators(&mut self, input: &mut impl BufRead) -> Result<Option<u8>> {
        loop {
            match input.fill_buf()?.first().copied() {
                Some(b'\n') => self.newlines += 1,
                Some(b' ' | b'\t' | b'\r' | b',') => {}
                Some(b']') if self.is_in_array => self.is_in_array = false,
                Some(b'[') if !self.is_in_array => self.is_in_array = true,
                other => return Ok(other),
            }
            input.consume(1);
            self.offset += 1;
        }
    }
}

/// Keeps what is read through it. The parser reads no further than an object's closing brace.
struct Copying<'a, R> {
    input: R,
    text: &'a mut Vec<u8>,
}

impl<R: Read> Read for Copying<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.text.extend_from_slice(&buffer[..length]);
        Ok(length)
    }
}
