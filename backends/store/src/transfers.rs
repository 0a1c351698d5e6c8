//! Has the engine run a call's transfers. Each of several folders gets a batch and a deadline of its
//! own, so that a drive which hangs does not hold up the others.

use std::io;

use futures_util::future::join_all;
use tokio::time::Instant;

use crate::{
    batch::{Batch, Moved, Payload, Transfer},
    deadline::overdue,
    extent::Extent,
    format::BLOCK,
    health::Condition,
    parts::{Entered, io_ended},
};

/// Moves each payload to or from its extent, and gives the results in the same order.
pub(crate) async fn run(parts: &Entered, transfers: Vec<(Extent, Payload)>) -> Vec<Moved> {
    let order: Vec<_> = transfers.iter().map(|(extent, _)| extent.folder()).collect();
    let mut by_folder: Vec<_> = parts.store.folders.iter().map(|_| Vec::new()).collect();
    transfers.into_iter().for_each(|it| by_folder[it.0.folder()].push(it));
    let batches =
        by_folder.into_iter().enumerate().map(|(folder, it)| in_folder(parts, folder, it));
    let mut moved: Vec<_> = join_all(batches).await.into_iter().map(Vec::into_iter).collect();
    let no_answer = || (None, Err(no_answer()));
    order.into_iter().map(|folder| moved[folder].next().unwrap_or_else(no_answer)).collect()
}

pub(crate) fn no_answer() -> io::Error {
    io::Error::other("the I/O engine gave no result")
}

async fn in_folder(parts: &Entered, folder: usize, all: Vec<(Extent, Payload)>) -> Vec<Moved> {
    if all.is_empty() {
        return Vec::new();
    }
    let (store, extents) = (&parts.store, Vec::from_iter(all.iter().map(|(extent, _)| *extent)));
    let transfer = |(extent, buffer): (Extent, Payload)| {
        let (file, offset) = (store.folders[folder].data.0.clone(), extent.blocks().start * BLOCK);
        Transfer { file, offset, len: extent.padded_len(), buffer }
    };
    let ((batch, answer), own) =
        (Batch::new(all.into_iter().map(transfer).collect()), parts.clone());
    let mut work = Box::pin(async move {
        own.engine.submit(batch).await;
        answer.await
    });
    if store.folders.len() == 1 || !parts.engine.has_a_queue_for_each_file() {
        return work.await;
    }
    // A drive that ends other batches is only busy.
    let ended = || store.space.lock().health(folder).ended;
    loop {
        let before = ended();
        if let Ok(moved) = tokio::time::timeout(store.deadline, &mut work).await {
            store.space.lock().health(folder).ended += 1;
            return moved;
        } else if ended() == before {
            break;
        }
    }
    if !stall(parts, folder, &extents) {
        return work.await;
    }
    let failed = extents.iter().map(|_| (None, Err(overdue(store.deadline)))).collect();
    let parts = parts.clone();
    tokio::spawn(async move {
        work.await;
        let mut space = parts.store.space.lock();
        extents.into_iter().for_each(|extent| space.unpin(extent));
        space.health(folder).late -= 1;
        drop(space);
        io_ended(&parts);
    });
    failed
}

/// Takes a folder out of use, and keeps the extents of its overdue batch from reuse. It is false
/// for the last folder in use.
fn stall(parts: &Entered, folder: usize, extents: &[Extent]) -> bool {
    let mut space = parts.store.space.lock();
    if space.condition(folder) == Condition::InUse
        && !space.take_out_of_use(folder, Condition::Stalled(Instant::now()))
    {
        return false;
    }
    extents.iter().for_each(|extent| space.pin(*extent));
    space.health(folder).late += 1;
    true
}
