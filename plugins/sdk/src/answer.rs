//! A call's result, in a form that holds no buffer, and as the host reads it.

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Cursor, Error, ErrorKind, Header, Listing, Page, Result};

#[derive(Default)]
pub(crate) struct Answer {
    outcomes: Vec<Outcome>,
    next: Option<Cursor>,
}

impl Answer {
    /// One outcome for each result.
    pub(crate) fn each<T>(
        results: impl IntoIterator<Item = Result<T>>,
        outcome: impl Fn(T) -> Result<Outcome>,
    ) -> Self {
        let outcomes = results.into_iter().map(|result| {
            result.and_then(&outcome).unwrap_or_else(|error| Outcome::Failed((&error).into()))
        });
        Self { outcomes: outcomes.collect(), next: None }
    }
}

impl From<Page> for Answer {
    fn from(page: Page) -> Self {
        Self { outcomes: page.listings.into_iter().map(Outcome::Listed).collect(), next: page.next }
    }
}

pub(crate) enum Outcome {
    Done,
    Absent,
    Found(Header, usize),
    Listed(Listing),
    Failed(Failure),
}

impl Outcome {
    pub(crate) fn raw(&self) -> abi::Outcome {
        let done = abi::Outcome { status: Status::OK, key: [0; 32], header: Bytes::EMPTY, len: 0 };
        let found = |header: &Header, len| abi::Outcome {
            header: Bytes::new(header.as_bytes()),
            len,
            ..done
        };
        match self {
            Self::Done => done,
            Self::Absent => abi::Outcome { status: Status::of(abi::STATUS_ABSENT), ..done },
            Self::Found(header, len) => found(header, *len),
            Self::Listed(Listing { key, header, len }) => {
                abi::Outcome { key: *key.as_bytes(), ..found(header, *len) }
            }
            Self::Failed(failure) => abi::Outcome { status: failure.status(), ..done },
        }
    }
}

/// An error that owns the text which its status points to.
pub(crate) struct Failure {
    code: u32,
    flags: u32,
    message: String,
}

impl Failure {
    pub(crate) fn status(&self) -> Status {
        Status { code: self.code, flags: self.flags, message: Bytes::new(self.message.as_bytes()) }
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Config => abi::STATUS_CONFIG,
            ErrorKind::Input => abi::STATUS_INPUT,
            ErrorKind::Incompatible => abi::STATUS_INCOMPATIBLE,
            ErrorKind::Unsupported => abi::STATUS_UNSUPPORTED,
            ErrorKind::Full => abi::STATUS_FULL,
            ErrorKind::Damaged => abi::STATUS_DAMAGED,
            ErrorKind::Timeout => abi::STATUS_TIMEOUT,
            ErrorKind::Io => abi::STATUS_IO,
            ErrorKind::Closed => abi::STATUS_CLOSED,
            _ => abi::STATUS_INTERNAL,
        };
        let flags = if error.is_retryable() { abi::FLAG_RETRYABLE } else { 0 };
        Self { code, flags, message: error.to_string() }
    }
}

/// Gives `send` the answer as the host reads it. Its pointers are valid until `send` returns.
pub(crate) fn with_raw(answer: &Result<Answer>, send: impl FnOnce(&abi::Answer)) {
    let failure = answer.as_ref().err().map(Failure::from);
    let outcomes: Vec<_> = answer.iter().flat_map(|ok| &ok.outcomes).map(Outcome::raw).collect();
    let next = answer.as_ref().ok().and_then(|ok| ok.next.as_ref());
    send(&abi::Answer {
        status: failure.as_ref().map_or(Status::OK, Failure::status),
        outcomes: outcomes.as_ptr(),
        outcome_count: outcomes.len(),
        more: next.is_some().into(),
        cursor: next.map_or(Bytes::EMPTY, |cursor| Bytes::new(&cursor.0)),
    });
}
