//! From the host's request to a call of the backend.
#![allow(unsafe_code)]

use std::sync::Arc;

use kvrack_abi::{self as abi, Bytes, Item};
use kvrack_backend::{
    Backend, Buffer, BufferMut, Cursor, Error, ErrorKind, Header, Key, Page, Read, Record, Result,
};

use crate::{
    answer::{self, Answer},
    ticket::{HostMemory, Ticket},
};

/// A request that borrows nothing but its payloads.
pub(crate) enum Request {
    Put(Vec<Record>),
    Get(Vec<Read>),
    Contains(Vec<Key>),
    Headers(Vec<Key>),
    Remove(Vec<Key>),
    Touch(Vec<Key>),
    Scan(Cursor),
    Flush,
    Close,
}

impl Request {
    /// # Safety
    ///
    /// Every pointer in `raw` is valid, and `ticket` is that of its call.
    pub(crate) unsafe fn read(raw: &abi::Request, ticket: &Arc<Ticket>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let items = unsafe { abi::view(raw.items, raw.item_count, usize::MAX) };
        let items = items.ok_or_else(null)?.iter();
        let key = |item: &Item| Key::new(item.key);
        // SAFETY: the span is of this call, and each item is visited once.
        let memory = |item: &Item| unsafe { HostMemory::new(&item.payload, ticket) };
        let record = |item: &Item| {
            // SAFETY: the caller's promise.
            let header = Header::new(unsafe { bytes(&item.header) }?)?;
            Ok(Record { key: key(item), header, payload: Buffer::new(memory(item)?) })
        };
        let read = |item: &Item| Ok(Read { key: key(item), into: BufferMut::new(memory(item)?) });
        Ok(match raw.op {
            abi::OP_PUT => Self::Put(items.map(record).collect::<Result<_>>()?),
            abi::OP_GET => Self::Get(items.map(read).collect::<Result<_>>()?),
            abi::OP_CONTAINS => Self::Contains(items.map(key).collect()),
            abi::OP_HEADERS => Self::Headers(items.map(key).collect()),
            abi::OP_REMOVE => Self::Remove(items.map(key).collect()),
            // SAFETY: the caller's promise.
            abi::OP_SCAN => Self::Scan(Cursor(unsafe { bytes(&raw.cursor) }?.to_vec())),
            abi::OP_TOUCH => Self::Touch(items.map(key).collect()),
            abi::OP_FLUSH => Self::Flush,
            abi::OP_CLOSE => Self::Close,
            other => {
                let message = format!("the plugin does not know operation {other}");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        })
    }

    /// Calls the backend. Counts and lengths are the host's to check, as it must for any plugin.
    pub(crate) async fn run(self, backend: Arc<dyn Backend>) -> Result<Answer> {
        let done = |()| answer::found(Header::default(), 0);
        Ok(match self {
            Self::Put(records) => Answer::each(backend.put(records).await, done),
            Self::Get(reads) => {
                let asked: Vec<_> = reads.iter().map(|read| read.into.span().addr()).collect();
                let results = backend.get(reads).await.into_iter().enumerate();
                Answer::each(results.map(|(at, result)| Ok((at, result?))), |(at, found)| {
                    let Some(found) = found else { return Ok(None) };
                    // Only a length crosses back, so bytes in any other buffer would be lost.
                    if asked.get(at) != Some(&found.buffer.span().addr()) {
                        let message = "the plugin answered a get with another buffer than its own";
                        return Err(Error::new(ErrorKind::Internal, message));
                    }
                    answer::found(found.header, found.len)
                })
            }
            Self::Contains(keys) => Answer::each(backend.contains(keys).await, |len| {
                len.map_or(Ok(None), |len| answer::found(Header::default(), len))
            }),
            Self::Headers(keys) => Answer::each(backend.headers(keys).await, Ok),
            Self::Touch(keys) => Answer::each(backend.touch(keys).await, done),
            Self::Remove(keys) => Answer::each(backend.remove(keys).await, done),
            Self::Scan(cursor) => {
                let Page { listings, next } = backend.scan(cursor).await?;
                Answer { outcomes: listings.into_iter().map(|it| Ok(Some(it))).collect(), next }
            }
            Self::Flush => backend.flush().await.map(|()| Answer::default())?,
            Self::Close => backend.close().await.map(|()| Answer::default())?,
        })
    }
}

/// # Safety
///
/// The bytes are valid for as long as `raw` is borrowed.
pub(crate) unsafe fn bytes(raw: &Bytes) -> Result<&[u8]> {
    // SAFETY: the caller's promise.
    unsafe { raw.get(usize::MAX) }.ok_or_else(null)
}

pub(crate) fn null() -> Error {
    Error::input("the host passed a null pointer")
}
