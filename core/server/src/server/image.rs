//! A paused server as one file and a list of descriptors, and back.
//!
//! Each buffer becomes its place in the pool. The layout is part of the
//! [`TAKE_OVER_VERSION`](crate::protocol::TAKE_OVER_VERSION).

use std::{
    fs::File,
    io::{self, Write},
    ops::Range,
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use kvrack_backend::{Buffer, Error, ErrorKind, Placement, Result};
use kvrack_manager::service::{self, Checkpoint, SavedCache};
use kvrack_memory::{Adopted, Extent, Pool, PoolImage, PoolOptions};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::{
    account::{Granted, Memory},
    saved::SavedSession,
    session::Paused,
};

/// It is enough for a hundred million chunks.
const MAX_BYTES: u64 = 16 << 30;

/// It is written with references to the sessions, and read with the sessions themselves.
#[derive(Serialize, Deserialize)]
struct Image<Session> {
    epoch: u64,
    capacity: u64,
    is_huge: bool,
    next_segment: u64,
    segments: Vec<(u64, bool)>,
    free: Vec<Range<u64>>,
    marked: Vec<u64>,
    cache: SavedCache,
    /// Each with the number of its descriptors.
    sessions: Vec<(Session, usize)>,
    accepted: u64,
    /// Those of the cached chunks, and then those of the grants to read.
    sealed: Vec<Extent>,
    cached: usize,
    slots: Vec<Extent>,
}

/// What the new process has of the old one. Its pool is frozen.
pub(super) struct Inherited {
    pub(super) pool: Pool,
    pub(super) checkpoint: Checkpoint,
    pub(super) paused: Vec<Paused>,
    pub(super) accepted: u64,
    /// The rest of what the old process has in use, to be held until it has exited.
    pub(super) rest: Vec<Buffer>,
}

/// Freezes the pool. It gives the image's file, the segments and then the files of each session.
pub(super) async fn pack(
    pool: &Pool,
    checkpoint: Checkpoint,
    paused: &[Paused],
    accepted: u64,
) -> Result<Vec<OwnedFd>> {
    let (books, segment_files) = pool.freeze().await?;
    let PoolImage { epoch, capacity, is_huge, next_segment, segments, free, marked } = books;
    let extent = |(at, len): (Option<Placement>, usize)| {
        let outside = || Error::new(ErrorKind::Unsupported, "a chunk in RAM lies outside the pool");
        at.map(|at| Pool::extent(at, len)).ok_or_else(outside)
    };
    let Checkpoint { saved: cache, payloads } = checkpoint;
    let sealed = payloads.iter().map(|payload| extent((payload.placement(), payload.len())));
    let (mut sealed, mut slots) = (sealed.collect::<Result<Vec<_>>>()?, Vec::new());
    for memory in paused.iter().flat_map(|session| &session.memory.0) {
        let list = if matches!(memory, Memory::Slot(_)) { &mut slots } else { &mut sealed };
        list.push(extent(memory.placement())?);
    }
    let image = Image {
        epoch,
        capacity,
        is_huge,
        next_segment,
        segments,
        free,
        marked,
        cache,
        sessions: paused.iter().map(|session| (&session.saved, session.files.len())).collect(),
        accepted,
        sealed,
        cached: payloads.len(),
        slots,
    };
    let mut file =
        File::from(memfd_create("kvrack-image", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    file.write_all(&postcard::to_stdvec(&image).map_err(io::Error::other)?)?;
    // Letting go of each buffer takes time, which clients need not wait for.
    tokio::task::spawn_blocking(move || drop((payloads, image.cache)));
    let of_sessions = paused.iter().flat_map(|session| &session.files).map(OwnedFd::try_clone);
    let own = [file.into()].into_iter().chain(segment_files).map(Ok);
    Ok(own.chain(of_sessions).collect::<io::Result<_>>()?)
}

/// Undoes [`pack`], in another process.
pub(super) fn unpack(files: Vec<OwnedFd>, options: &PoolOptions) -> Result<Inherited> {
    let (count, mut files) = (files.len(), files.into_iter());
    let file = File::from(files.next().ok_or_else(unsound)?);
    let len = Some(file.metadata()?.len()).filter(|len| *len <= MAX_BYTES).ok_or_else(unsound)?;
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, 0)?;
    let image: Image<SavedSession> = postcard::from_bytes(&bytes).map_err(|_| unsound())?;
    let Image { epoch, capacity, is_huge, next_segment, segments, free, marked, .. } = image;
    let Image { cache, sessions, accepted, sealed, cached, slots, .. } = image;
    let expected = sessions.iter().fold(1 + segments.len(), |sum, (_, it)| sum.saturating_add(*it));
    if count != expected || cached > sealed.len() {
        return Err(unsound());
    }
    let segment_files = files.by_ref().take(segments.len()).collect();
    let books = PoolImage { epoch, capacity, is_huge, next_segment, segments, free, marked };
    let Adopted { pool, sealed: mut payloads, writable, rest } =
        Pool::adopt(options, &books, segment_files, [&sealed, &slots])?;
    let (mut chunks, mut slots) = (payloads.split_off(cached).into_iter(), writable.into_iter());
    let session = |(saved, count): (SavedSession, usize)| {
        let grants = saved.account.iter().flat_map(|account| &account.grants);
        let memory = grants.map(|grant| match grant.store {
            Some(store) => Some(Memory::Slot(service::slot(grant.index, slots.next()?, store))),
            None => Some(Memory::Chunk { index: grant.index, buffer: chunks.next()? }),
        });
        let memory = Granted(memory.collect::<Option<_>>()?);
        Some(Paused { saved, files: files.by_ref().take(count).collect(), memory })
    };
    let paused = sessions.into_iter().map(session).collect::<Option<_>>().ok_or_else(unsound)?;
    Ok(Inherited {
        pool,
        checkpoint: Checkpoint { saved: cache, payloads },
        paused,
        accepted,
        rest,
    })
}

fn unsound() -> Error {
    Error::new(ErrorKind::Damaged, "its image cannot be read")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If this fails, a type in the image has changed. Raise the version of the take-over, and go on
    /// reading this one, or no running server could be upgraded.
    #[test]
    fn an_image_of_version_1_is_read_to_its_end_and_written_the_same() {
        let bytes = include_bytes!("image-v1.bin");
        let image: Image<SavedSession> = postcard::from_bytes(bytes).unwrap();
        assert_eq!(postcard::to_stdvec(&image).unwrap(), bytes);
        assert_eq!((image.cached, image.sealed.len(), image.slots.len()), (4, 7, 1));
        let connection = image.sessions[0].0.connection.as_ref().unwrap();
        assert_eq!([connection.leases.len(), connection.transfers.len()], [1, 3]);
    }
}
