//! The names and values that are stored.
//!
//! A record is a head and, if it is large, further pieces. The head's value is a [`Head`] and the
//! first piece of the payload. It is written last, and names the other pieces by a stamp that is
//! new for each write, so a reader never mixes the pieces of two writers.

use kvrack_backend::{Error, ErrorKind, Header, Key, MAX_PAYLOAD, Result};

pub(crate) const MIN_PIECE: usize = 64 << 10;
pub(crate) const MAX_PIECE: usize = 4 << 20;
const MAGIC: &[u8; 4] = b"kvrk";
/// Pieces are cut this much short. With the server's own few bytes, each then fits its allocator's
/// size class, where the next class would count a quarter more against `maxmemory`.
const SLACK: usize = 256;

/// The names under one prefix: `PREFIXv1:{KEY}` for a head and `PREFIXv1:{KEY}:STAMP:INDEX` for a
/// piece. The braces put a record into one slot of a cluster.
#[derive(Clone)]
pub(crate) struct Names {
    prefix: String,
}

impl Names {
    pub(crate) fn under(prefix: &str) -> Result<Self> {
        if prefix.split_once('{').is_some_and(|(_, tag)| tag.starts_with('}')) {
            return Err(Error::config(
                "with {} a cluster would scatter a chunk's pieces; remove it",
            ));
        }
        Ok(Self { prefix: prefix.into() })
    }

    pub(crate) fn head(&self, key: &Key) -> String {
        format!("{}v1:{{{key}}}", self.prefix)
    }

    /// The names of the pieces after the first.
    pub(crate) fn pieces(&self, key: &Key, head: &Head) -> Vec<String> {
        let (name, stamp) = (self.head(key), head.stamp);
        (1..head.len.div_ceil(head.stride))
            .map(|index| format!("{name}:{stamp:016x}:{index}"))
            .collect()
    }

    /// A name under the prefix that is no record's.
    pub(crate) fn other(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// A glob that matches every head and piece.
    pub(crate) fn pattern(&self) -> String {
        let escape = |c: char| "*?[]\\".contains(c).then_some('\\').into_iter().chain([c]);
        self.prefix.chars().flat_map(escape).chain("v1:{*".chars()).collect()
    }

    /// The key that a name of exactly kvrack's form belongs to, and whether it is the head.
    pub(crate) fn parse(&self, name: &str) -> Option<(Key, bool)> {
        let (key, rest) = name.strip_prefix(&self.prefix)?.strip_prefix("v1:{")?.split_once('}')?;
        let is_piece = || {
            let (stamp, index) = rest.strip_prefix(':')?.split_once(':')?;
            let (stamp, index) = (u64::from_str_radix(stamp, 16).ok()?, index.parse::<u32>().ok()?);
            Some(rest == format!(":{stamp:016x}:{index}"))
        };
        (rest.is_empty() || is_piece()?).then_some((Key::from_hex(key)?, rest.is_empty()))
    }
}

/// The start of a head's value.
pub(crate) struct Head {
    /// The whole payload's length.
    pub(crate) len: usize,
    /// The length of every piece but the last.
    pub(crate) stride: usize,
    pub(crate) stamp: u64,
    pub(crate) header: Header,
}

impl Head {
    pub(crate) const MAX_LEN: usize = 21 + Header::MAX_LEN;

    pub(crate) fn new(header: Header, len: usize, piece_size: usize) -> Self {
        let stride = if len <= piece_size { len } else { piece_size - SLACK };
        Self { len, stride, stamp: fastrand::u64(..), header }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (len, stride) = ((self.len as u32).to_le_bytes(), (self.stride as u32).to_le_bytes());
        let header = self.header.as_bytes();
        [MAGIC, &len[..], &stride, &self.stamp.to_le_bytes(), &[header.len() as u8], header]
            .concat()
    }

    /// The head at the start of `value`, and what follows it.
    pub(crate) fn decode<'a>(key: &Key, value: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let decode = || {
            let (len, rest) = value.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (stride, rest) = rest.split_first_chunk()?;
            let (stamp, rest) = rest.split_first_chunk()?;
            let (header_len, rest) = rest.split_first()?;
            let (header, rest) = rest.split_at_checked(usize::from(*header_len))?;
            let [len, stride] = [len, stride].map(|bytes| u32::from_le_bytes(*bytes) as usize);
            let is_sound = (1..=MAX_PAYLOAD).contains(&len)
                && (len.min(MIN_PIECE - SLACK)..=len.min(MAX_PIECE)).contains(&stride);
            let (stamp, header) = (u64::from_le_bytes(*stamp), Header::new(header).ok()?);
            is_sound.then_some((Self { len, stride, stamp, header }, rest))
        };
        decode().ok_or_else(|| damaged(key, "its value is not in kvrack's format"))
    }
}

pub(crate) fn damaged(key: &Key, problem: &str) -> Error {
    Error::new(ErrorKind::Damaged, format!("record {key}: {problem}"))
}
