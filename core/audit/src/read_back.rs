//! Reads records after their write, and fails the put of each that differs.

use std::{io, slice};

use futures_util::{StreamExt, stream};
use kvrack_backend::{
    Backend, BufferMut, Error, ErrorKind, Found, Header, Location, Read, Record, Result, Storage,
};
use kvrack_kernels::checksum;

use super::{
    Audited,
    line::{Item, Operation},
};
use kvrack_chunk::{Meta, is_encoded, stored_checksum};
use tokio::task::{spawn_blocking, yield_now};

/// The memory for one tier's reads. A longer record takes its own length, and is read alone.
pub(super) const SCRATCH: usize = 64 << 20;
const READS_AT_ONCE: usize = 16;
/// Up to this length, comparing costs less than a change of thread.
const SHORT: usize = 4 << 20;

impl Audited {
    pub(super) async fn read_back(&self, given: Vec<Record>, results: &mut [Result<()>]) {
        let is_shared = self.storage == Storage::Shared;
        let written = given.into_iter().zip(results).filter(|(_, result)| result.is_ok());
        let checks: Vec<_> = written
            .map(|(record, result)| async move {
                let key = record.key;
                let verdict = self.confirm(record, is_shared).await;
                let is_wrong = matches!(verdict, Ok(Err(_)));
                *result = verdict.flatten().map_err(|it| it.context("read_back"));
                // A put that fails must not leave its record, unless that may be another host's.
                if is_wrong || (result.is_err() && !is_shared) {
                    self.remove(vec![key]).await;
                }
            })
            .collect();
        stream::iter(checks).buffer_unordered(READS_AT_ONCE).count().await;
    }

    /// The verdict on the record's bytes, or why there is none.
    async fn confirm(&self, record: Record, is_shared: bool) -> Result<Result<()>> {
        let (key, len) = (record.key, record.payload.len());
        // The manager starts a put to RAM under its lock, and may evict the record right after.
        let kept = (self.storage == Storage::Pool).then(|| self.inner.peek(&key));
        if kept.is_some() {
            yield_now().await;
        }
        let _room = self.scratch.acquire_many(len.min(SCRATCH) as u32).await;
        let read = Read { key, into: BufferMut::zeroed(len) };
        let mut call = self.begin(Operation::ReadBack, [Item::of(key)]);
        let unanswered = || Err(Error::new(ErrorKind::Internal, "the backend gave no result"));
        let answer = match kept {
            Some(kept) => kept.map(|it| read.fill(record.header.clone(), it.bytes()?)).transpose(),
            None => self.inner.get(vec![read]).await.pop().unwrap_or_else(unanswered),
        };
        call.end(slice::from_ref(&answer), |item, found| {
            item.found(found.as_ref().map(|found| found.len));
        });
        let wrong = |how| Error::new(ErrorKind::Damaged, format!("record {key} {how}"));
        let found = answer?.ok_or_else(|| wrong("is missing right after its write"))?;
        let compare = move || compare(&record, &found, is_shared);
        let compared = if len <= SHORT { Ok(compare()) } else { spawn_blocking(compare).await };
        let (sum, is_right) = compared.map_err(io::Error::from)??;
        let verdict = if is_right { Ok(()) } else { Err(wrong("is not what was written")) };
        for item in &mut call.items {
            item.checksum = Some(sum);
            if let Err(error) = &verdict {
                self.audit.accuse(item, error);
            }
        }
        Ok(verdict)
    }
}

/// The checksum of what was found, and whether that is what was given.
fn compare(given: &Record, found: &Found, is_shared: bool) -> Result<(u64, bool)> {
    let bytes = found.buffer.bytes()?.get(..found.len).unwrap_or_default();
    let sum = checksum(&[bytes]);
    let fits_header = stored_checksum(&found.header) == Some(sum);
    // Another host may have stored its own copy since, and each encodes to other bytes.
    if is_shared
        && found.header != given.header
        && is_encoded(&given.header)
        && is_encoded(&found.header)
    {
        let why = "another host's record has taken its place";
        return Err(Error::new(ErrorKind::Incompatible, why));
    }
    let is_right = match (found.header == given.header, given.payload.location()) {
        (true, Location::Host) => given.payload.bytes()? == bytes,
        (true, _) => fits_header,
        // Another host may have stored its own copy of the chunk since.
        (false, _) => is_shared && is_same_chunk(given, &found.header)? && fits_header,
    };
    Ok((sum, is_right && found.len == given.payload.len()))
}

/// Whether `header` is sound, and differs from the given one only in its origin and its checksums.
/// One of a newer kvrack cannot be judged.
fn is_same_chunk(given: &Record, header: &Header) -> Result<bool> {
    let fields = |header| match Meta::decode(given.key, header, given.payload.len()) {
        Ok((meta, _)) => Ok(Some(Meta { origin: Default::default(), ..meta })),
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
        Err(error) => Err(error),
    };
    let theirs = fields(header)?;
    Ok(theirs.is_some() && theirs == fields(&given.header)?)
}
