//! The way of a payload: `put` places, writes and commits it; `get` finds, pins and reads it.
//!
//! Each step takes a whole batch, and an item that has failed is carried through the later steps
//! as its error. A step leaves the async thread only if some item needs that.

use std::{io, num::NonZeroU32, sync::Arc, time::Instant};

use kvrack_backend::{
    Buffer, BufferMut, Error, ErrorKind, Found, MAX_PAYLOAD, Read, Record, Result,
};

use crate::{
    batch::{Direction, Moved, Payload},
    config::MAX_FOLDERS,
    extent::Extent,
    parts::Entered,
    store::{ExtentStore, Stored},
    task::blocking,
    transfers::{no_answer, run},
};

/// An admitted record, with its extent if it has one yet.
type Admitted = (Record, NonZeroU32, Option<Extent>);

/// A read whose record is pinned.
struct Claim {
    stored: Stored,
    /// The caller's buffer, where the engine fills an aligned stand-in.
    unaligned: Option<BufferMut>,
}

/// A record that one of several folders fails to take is tried once more, and so goes to another.
pub(crate) async fn put(parts: &Entered, records: Vec<Record>) -> Vec<Result<()>> {
    let copies = if parts.store.folders.len() > 1 { records.clone() } else { Vec::new() };
    let mut results = try_put(parts, records).await;
    let is_drives = |it: &Error| matches!(it.kind(), ErrorKind::Io | ErrorKind::Timeout);
    let failed = results.iter_mut().zip(copies).filter(|(it, _)| it.as_ref().is_err_and(is_drives));
    let (failed, copies): (Vec<_>, Vec<_>) = failed.unzip();
    if !copies.is_empty() {
        failed.into_iter().zip(try_put(parts, copies).await).for_each(|(old, new)| *old = new);
    }
    results
}

async fn try_put(parts: &Entered, records: Vec<Record>) -> Vec<Result<()>> {
    let store = &parts.store;
    let admitted: Vec<_> = records.into_iter().map(|record| admit(store, record)).collect();
    let is_ready = |(record, _, extent): &Admitted| extent.is_some() && record.payload.is_aligned();
    let blocks = !admitted.iter().flatten().all(is_ready);
    let prepared = step(store, blocks, admitted, |store, item| prepare(store, item?)).await;

    let (mut results, mut records, mut transfers) = (Vec::new(), Vec::new(), Vec::new());
    for item in prepared {
        results.push(item.map(|(stored, buffer)| {
            transfers.push((stored.extent, Payload::Source(buffer)));
            records.push(stored);
        }));
    }
    let moved = run(parts, transfers).await;

    let mut written = Vec::with_capacity(records.len());
    let waiting = results.iter_mut().filter(|result| result.is_ok());
    for ((result, stored), (_, count)) in waiting.zip(records).zip(moved) {
        *result = check_count(store, &stored, Direction::Write, count);
        match result {
            Ok(()) => written.push(stored),
            Err(_) => {
                let mut space = store.space.lock();
                space.free(stored.extent);
                space.avoid(stored.extent.folder(), Instant::now());
            }
        }
    }
    if !written.is_empty() {
        let store = store.clone();
        let committed = blocking(move || store.commit(written)).await;
        let waiting = results.iter_mut().filter(|result| result.is_ok());
        waiting.zip(committed).for_each(|(result, committed)| *result = committed);
    }
    results
}

pub(crate) async fn get(parts: &Entered, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
    let store = &parts.store;
    let found: Vec<_> = reads.into_iter().map(|read| (store.find_cached(read.key), read)).collect();
    let bounces = found.iter().any(|(_, read)| !read.into.is_aligned());
    let blocks = bounces || found.iter().any(|(cached, _)| cached.is_none());
    let claimed = step(store, blocks, found, |store, (cached, read)| {
        let stored = cached.map_or_else(|| store.find(read.key), Ok)?;
        stored.map(|stored| claim(store, stored, read)).transpose()
    });

    let (mut claims, mut transfers) = (Vec::new(), Vec::new());
    for item in claimed.await {
        claims.push(item.transpose().map(|item| {
            let (claim, buffer) = item?;
            transfers.push((claim.stored.extent, Payload::Target(buffer)));
            Ok(claim)
        }));
    }
    let mut answers = run(parts, transfers).await.into_iter();

    let mut answer = |claim: Result<Claim>| claim.map(|claim| (claim, answers.next()));
    let answered = claims.into_iter().map(|claim| claim.map(&mut answer).transpose()).collect();
    step(store, bounces, answered, |store, item: Result<Option<_>>| {
        item?.map(|(claim, answer)| deliver(store, claim, answer)).transpose()
    })
    .await
}

/// Maps `items`, off the async thread if that `blocks`.
async fn step<T: Send + 'static, U: Send + 'static>(
    store: &Arc<ExtentStore>,
    blocks: bool,
    items: Vec<T>,
    map: impl Fn(&ExtentStore, T) -> U + Send + 'static,
) -> Vec<U> {
    let store = store.clone();
    let work = move || items.into_iter().map(|item| map(&store, item)).collect();
    if blocks { blocking(work).await } else { work() }
}

fn admit(store: &ExtentStore, record: Record) -> Result<Admitted> {
    let (key, bytes) = (record.key, record.payload.len());
    let Some(len) = NonZeroU32::new(bytes as u32).filter(|_| bytes <= MAX_PAYLOAD) else {
        let message = format!("record {key} has {bytes} bytes; a payload has 1 to {MAX_PAYLOAD}");
        return Err(Error::input(message));
    };
    let mut space = store.space.lock();
    if !space.admit(len) {
        let message = format!("the capacity has no room for {bytes} more bytes; remove records");
        return Err(Error::new(ErrorKind::Full, message));
    }
    Ok((record, len, space.take_idle(len, &[true; MAX_FOLDERS])))
}

/// Gives a record an extent and an aligned buffer. Blocks if it lacks either.
fn prepare(store: &ExtentStore, (record, len, extent): Admitted) -> Result<(Stored, Buffer)> {
    let Record { key, header, payload } = record;
    let extent = extent.map_or_else(|| store.place(len), Ok)?;
    let buffer = aligned(payload).inspect_err(|_| store.space.lock().free(extent))?;
    Ok((Stored { key, header, extent }, buffer))
}

fn aligned(payload: Buffer) -> Result<Buffer> {
    if payload.is_aligned() {
        return Ok(payload);
    }
    let mut copy = BufferMut::zeroed(payload.len());
    copy.bytes_mut()?.copy_from_slice(payload.bytes()?);
    Ok(copy.seal())
}

/// Chooses the buffer that the engine fills.
fn claim(store: &ExtentStore, stored: Stored, read: Read) -> Result<(Claim, BufferMut)> {
    let len = stored.extent.len.get() as usize;
    read.check_fits(len).inspect_err(|_| store.space.lock().unpin(stored.extent))?;
    Ok(match read.into.is_aligned() {
        true => (Claim { stored, unaligned: None }, read.into),
        false => (Claim { stored, unaligned: Some(read.into) }, BufferMut::zeroed(len)),
    })
}

fn deliver(store: &ExtentStore, claim: Claim, answer: Option<Moved>) -> Result<Found> {
    let Claim { stored, unaligned } = claim;
    store.space.lock().unpin(stored.extent);
    let (buffer, count) = answer.ok_or_else(no_answer)?;
    check_count(store, &stored, Direction::Read, count)?;
    let Some(Payload::Target(buffer)) = buffer else { return Err(no_answer().into()) };
    let Stored { key, header, extent } = stored;
    match unaligned {
        None => Ok(Found { header, buffer, len: extent.len.get() as usize }),
        Some(into) => Read { key, into }.fill(header, buffer.bytes()?),
    }
}

/// Only a whole transfer is a success.
fn check_count(
    store: &ExtentStore,
    &Stored { key, extent, .. }: &Stored,
    direction: Direction,
    count: io::Result<usize>,
) -> Result<()> {
    let (folder, len) = (extent.folder(), extent.padded_len());
    let (doing, short) = match direction {
        Direction::Read => ("reading", ErrorKind::Damaged),
        Direction::Write => ("writing", ErrorKind::Io),
    };
    let what = || format!("{doing} record {key}");
    Err(match count {
        Ok(count) if count == len => return Ok(()),
        Ok(count) => store.failed(
            folder,
            &what(),
            Error::new(short, format!("it ended after {count} of {len} bytes")),
        ),
        Err(error) if direction == Direction::Read => store.read_failed(folder, &what(), error),
        Err(error) => store.failed(folder, &what(), error),
    })
}
