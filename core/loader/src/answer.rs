//! Copies what a plugin hands over into the host's own types, and refuses what cannot be right.
//!
//! Every unsafe function here asks the same: a pointer that is not null, with a length within the
//! limit, points at that many values.
#![allow(unsafe_code)]

use std::fmt::Display;

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Cursor, Error, ErrorKind, Header, Key, Listing, MAX_PAYLOAD, Result};
use serde_json::{Map, Value};

/// The most bytes in a text or a cursor. A wild length is refused before it is followed.
const MAX_TEXT: usize = 16 << 20;

/// The most records in one page of a scan.
const MAX_LISTINGS: usize = 1 << 24;

const _: () = assert!(Header::MAX_LEN == abi::MAX_HEADER_LEN);

/// What a call was completed with.
pub(crate) struct Answer {
    /// `None` for an absent key. A listing has only the fields that the operation gives.
    pub(crate) outcomes: Vec<Result<Option<Listing>>>,
    pub(crate) next: Option<Cursor>,
}

/// An answer that breaks the interface's rules.
pub(crate) fn wrong(what: impl Display) -> Error {
    Error::new(ErrorKind::Internal, format!("the plugin {what}; report this to its author"))
}

/// Reads the answer to a request for `op` that had `items` items.
pub(crate) unsafe fn read(raw: *const abi::Answer, op: u32, items: usize) -> Result<Answer> {
    // SAFETY: the module's condition.
    let Some([raw]) = (unsafe { abi::view(raw, 1, 1) }) else {
        return Err(wrong("completed a call with a null answer"));
    };
    // SAFETY: the module's condition.
    unsafe { status(raw.status) }?;
    let (count, is_scan) = (raw.outcome_count, op == abi::OP_SCAN);
    if !is_scan && count != items {
        return Err(wrong(format_args!("gave {count} results for {items} items")));
    }
    // SAFETY: the module's condition.
    let outcomes = unsafe { abi::view(raw.outcomes, count, items.max(MAX_LISTINGS)) }
        .ok_or_else(|| wrong(format_args!("gave {count} results: a bad pointer, or too many")))?;
    // SAFETY: the module's condition.
    let outcomes = outcomes.iter().map(|raw| unsafe { outcome(raw, op) }).collect();
    // SAFETY: the module's condition.
    Ok(Answer { outcomes, next: unsafe { cursor(raw.cursor, is_scan && raw.more != 0) }? })
}

pub(crate) unsafe fn cursor(raw: Bytes, more: bool) -> Result<Option<Cursor>> {
    // SAFETY: the module's condition.
    more.then(|| Ok(Cursor(unsafe { bytes(raw, MAX_TEXT, "cursor") }?.to_vec()))).transpose()
}

unsafe fn outcome(raw: &abi::Outcome, op: u32) -> Result<Option<Listing>> {
    let looks_up = matches!(op, abi::OP_GET | abi::OP_CONTAINS | abi::OP_HEADERS);
    let may_be_absent = looks_up || matches!(op, abi::OP_REMOVE | abi::OP_TOUCH);
    if may_be_absent && raw.status.code == abi::STATUS_ABSENT {
        return Ok(None);
    }
    // SAFETY: the module's condition.
    unsafe { status(raw.status) }?;
    let mut listing = Listing { key: Key::new(raw.key), header: Header::default(), len: 0 };
    if looks_up || op == abi::OP_SCAN {
        if raw.len > MAX_PAYLOAD {
            return Err(wrong(format_args!("reported a payload of {} bytes", raw.len)));
        }
        listing.len = raw.len;
    }
    if matches!(op, abi::OP_GET | abi::OP_HEADERS | abi::OP_SCAN) {
        // SAFETY: the module's condition.
        listing.header = Header::new(unsafe { bytes(raw.header, Header::MAX_LEN, "header") }?)?;
    }
    Ok(Some(listing))
}

/// Success, or the error that a status stands for.
pub(crate) unsafe fn status(raw: Status) -> Result<()> {
    let kind = match raw.code {
        abi::STATUS_OK => return Ok(()),
        abi::STATUS_ABSENT => return Err(wrong("answered \"absent\" where that means nothing")),
        abi::STATUS_CONFIG => Some(ErrorKind::Config),
        abi::STATUS_INPUT => Some(ErrorKind::Input),
        abi::STATUS_INCOMPATIBLE => Some(ErrorKind::Incompatible),
        abi::STATUS_UNSUPPORTED => Some(ErrorKind::Unsupported),
        abi::STATUS_FULL => Some(ErrorKind::Full),
        abi::STATUS_DAMAGED => Some(ErrorKind::Damaged),
        abi::STATUS_TIMEOUT => Some(ErrorKind::Timeout),
        abi::STATUS_IO => Some(ErrorKind::Io),
        abi::STATUS_CLOSED => Some(ErrorKind::Closed),
        abi::STATUS_INTERNAL => Some(ErrorKind::Internal),
        // It may be of a later version, so its message and its flags still count.
        _ => None,
    };
    // SAFETY: the module's condition.
    let reason = Some(unsafe { text(raw.message, "message") }?).filter(|it| !it.is_empty());
    let message = match (kind, reason) {
        (Some(_), Some(reason)) => reason,
        (Some(kind), None) => format!("the plugin failed with {kind:?}, and gave no reason"),
        (None, reason) => {
            let reason = reason.as_deref().unwrap_or("it gave no reason");
            format!("the plugin failed with the unknown status {}: {reason}", raw.code)
        }
    };
    let error = Error::new(kind.unwrap_or(ErrorKind::Internal), message);
    Err(error.with_retryable(raw.flags & abi::FLAG_RETRYABLE != 0))
}

pub(crate) unsafe fn options(raw: Bytes) -> Result<Map<String, Value>> {
    // SAFETY: the module's condition.
    serde_json::from_str(&unsafe { text(raw, "description") }?)
        .map_err(|_| wrong("described its options with something other than a JSON object"))
}

pub(crate) unsafe fn text(raw: Bytes, what: &str) -> Result<String> {
    // SAFETY: the module's condition.
    Ok(String::from_utf8_lossy(unsafe { bytes(raw, MAX_TEXT, what) }?).into_owned())
}

pub(crate) unsafe fn bytes<'a>(raw: Bytes, limit: usize, what: &str) -> Result<&'a [u8]> {
    // SAFETY: the module's condition, and no caller keeps the bytes for longer than they are valid.
    unsafe { raw.get(limit) }.ok_or_else(|| match raw.len {
        len if len > limit => wrong(format_args!("gave a {what} of {len} bytes, over {limit}")),
        _ => wrong(format_args!("gave a null pointer for a {what}")),
    })
}
