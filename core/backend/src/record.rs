//! What goes into a backend, and what comes back.

use crate::{Buffer, BufferMut, Error, ErrorKind, Key, Result};

/// A few bytes that are stored beside a payload. They mean nothing to a backend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header(Box<[u8]>);

impl Header {
    /// The most bytes that a header has.
    pub const MAX_LEN: usize = 192;

    /// A header with these bytes, unless there are more than [`MAX_LEN`](Self::MAX_LEN).
    pub fn new(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > Self::MAX_LEN {
            let (len, max) = (bytes.len(), Self::MAX_LEN);
            return Err(Error::input(format!(
                "a header of {len} bytes is over the limit of {max}"
            )));
        }
        Ok(Self(bytes.into()))
    }

    /// The header's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// What a backend stores.
#[derive(Clone, Debug)]
pub struct Record {
    /// Its name.
    pub key: Key,
    /// Comes back with every read and scan.
    pub header: Header,
    /// At least one byte.
    pub payload: Buffer,
}

/// A request for one record.
#[derive(Debug)]
pub struct Read {
    /// The record's name.
    pub key: Key,
    /// Where its payload goes, from the start. It may be longer than the payload.
    pub into: BufferMut,
}

impl Read {
    /// Refuses a payload of `len` bytes that does not fit the buffer.
    pub fn check_fits(&self, len: usize) -> Result<()> {
        let room = self.into.len();
        if len <= room {
            return Ok(());
        }
        let message =
            format!("record {} has {len} bytes, and at most {room} were asked for", self.key);
        Err(Error::new(ErrorKind::Damaged, message))
    }

    /// Answers the request by copying `payload`.
    pub fn fill(mut self, header: Header, payload: &[u8]) -> Result<Found> {
        let len = payload.len();
        self.check_fits(len)?;
        self.into.bytes_mut()?[..len].copy_from_slice(payload);
        Ok(Found { header, buffer: self.into, len })
    }
}

/// The answer to a [`Read`].
#[derive(Debug)]
pub struct Found {
    /// As it was stored.
    pub header: Header,
    /// The buffer of the request.
    pub buffer: BufferMut,
    /// How many bytes of it now hold the payload.
    pub len: usize,
}

/// What is about to happen to [borrowed](crate::Backend::borrow) records. It changes no byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hint {
    /// They will be read soon, so bring them into RAM.
    Prefetch,
    /// They will not, so their RAM is better used for something else.
    Purge,
}

/// A record without its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    /// Its name.
    pub key: Key,
    /// As it was stored.
    pub header: Header,
    /// The payload's length.
    pub len: usize,
}

/// Where a scan goes on. Only the backend that made it reads it; the default is the start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor(pub Vec<u8>);

impl Cursor {
    /// The cursor of a backend that numbers its records.
    pub fn at(position: u64) -> Self {
        Self(position.to_le_bytes().into())
    }

    /// The number given to [`at`](Self::at), or 0 at the start.
    pub fn position(&self) -> u64 {
        self.0.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }
}

/// One step of a scan.
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// Any number of records, in any order.
    pub listings: Vec<Listing>,
    /// `None` after the last page.
    pub next: Option<Cursor>,
}

/// One step of a [`purge`](crate::Backend::purge).
#[derive(Clone, Debug, Default)]
pub struct Purged {
    /// How many records it removed.
    pub count: u64,
    /// `None` after the last step.
    pub next: Option<Cursor>,
}
