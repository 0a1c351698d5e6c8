//! A call's result, in a form that holds no buffer, and as the host reads it.

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Cursor, Error, ErrorKind, Header, Key, Listing, Result};

/// `None` for an absent key. Of a listing, the host reads only the fields that the operation gives.
pub(crate) type Outcome = Result<Option<Listing>>;

#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) next: Option<Cursor>,
}

impl Answer {
    /// One outcome for each result.
    pub(crate) fn each<T>(
        results: impl IntoIterator<Item = Result<T>>,
        outcome: impl Fn(T) -> Outcome,
    ) -> Self {
        Self { outcomes: results.into_iter().map(|it| outcome(it?)).collect(), next: None }
    }
}

/// The outcome of an item that has succeeded.
pub(crate) fn found(header: Header, len: usize) -> Outcome {
    Ok(Some(Listing { key: Key::new([0; 32]), header, len }))
}

/// It points into `outcome`.
pub(crate) fn raw(outcome: &Outcome) -> abi::Outcome {
    let bare = |status| abi::Outcome { status, key: [0; 32], header: Bytes::EMPTY, len: 0 };
    match outcome {
        Ok(Some(Listing { key, header, len })) => {
            let (key, header) = (*key.as_bytes(), Bytes::new(header.as_bytes()));
            abi::Outcome { status: Status::OK, key, header, len: *len }
        }
        Ok(None) => bare(Status::of(abi::STATUS_ABSENT)),
        Err(error) => bare(status(error)),
    }
}

/// It points to the error's message.
pub(crate) fn status(error: &Error) -> Status {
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
    Status { code, flags, message: Bytes::new(error.message().as_bytes()) }
}

/// Gives `send` the answer as the host reads it. Its pointers are valid until `send` returns.
pub(crate) fn with_raw(answer: &Result<Answer>, send: impl FnOnce(&abi::Answer)) {
    let outcomes: Vec<_> = answer.iter().flat_map(|ok| &ok.outcomes).map(raw).collect();
    let next = answer.as_ref().ok().and_then(|ok| ok.next.as_ref());
    send(&abi::Answer {
        status: answer.as_ref().err().map_or(Status::OK, status),
        outcomes: outcomes.as_ptr(),
        outcome_count: outcomes.len(),
        more: next.is_some().into(),
        cursor: next.map_or(Bytes::EMPTY, |cursor| Bytes::new(&cursor.0)),
    });
}
