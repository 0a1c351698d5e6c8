//! Reads every record and checks it.

use std::{mem, sync::Arc};

use futures_util::{StreamExt, stream};
use kvrack_backend::{ErrorKind, Key, Read, Result};

use super::room::{self, Need};
use crate::{
    Verified,
    hub::{Hub, closed},
    tier::{CALL_BYTES, Flight, fly},
};

const CALLS_AT_ONCE: usize = 4;

/// Tiers that keep the pool's own buffers have no checksums, and are left out. So are shared
/// tiers, of which the index knows only a part.
pub(super) async fn verify(
    hub: &Arc<Hub>,
    mut progress: impl FnMut(u64, u64),
) -> Result<Vec<Verified>> {
    let tiers = hub.tiers_where(|tier| !tier.keeps_pool_buffers() && !tier.is_shared());
    hub.settle(tiers).await;
    if hub.state.lock().closed {
        return Err(closed());
    }
    let mut work = Vec::new();
    for tier in tiers.iter() {
        let state = hub.state.lock();
        if !state.lanes[tier].recovered {
            return Err(hub.tiers[tier].blame(state.unavailable(tier)));
        }
        drop(state);
        work.push((tier, hub.chunks_in(tier).collect::<Vec<_>>()));
    }
    let (mut done, total) = (0, work.iter().map(|(_, chunks)| chunks.len() as u64).sum());
    let mut reports = Vec::new();
    for (tier, chunks) in work {
        let longest = chunks.iter().map(|(_, len)| *len).max().unwrap_or(1);
        let batch = (CALL_BYTES / longest).clamp(1, hub.tiers[tier].max_batch());
        // Tasks, so that giving up on the verification leaves no read half done.
        let tasks = chunks.chunks(batch).map(<[_]>::to_vec).collect::<Vec<_>>();
        let tasks =
            tasks.into_iter().map(|batch| hub.runtime.spawn(check(hub.clone(), tier, batch)));
        let mut parts = stream::iter(tasks).buffer_unordered(CALLS_AT_ONCE);
        let (name, lost) = (
            hub.tiers[tier].name.to_string(),
            mem::take(&mut hub.state.lock().lanes[tier].lost_at_start),
        );
        let mut report = Verified { name, chunks: lost, damaged: lost, ..Verified::default() };
        while let Some(part) = parts.next().await {
            let part = part.map_err(|_| closed())?;
            report.chunks += part.chunks;
            report.bytes += part.bytes;
            report.damaged += part.damaged;
            report.missing += part.missing;
            report.unreadable += part.unreadable;
            done += part.chunks;
            progress(done, total);
        }
        reports.push(report);
    }
    Ok(reports)
}

async fn check(hub: Arc<Hub>, tier: usize, chunks: Vec<(Key, usize)>) -> Verified {
    let bytes = chunks.iter().map(|(_, len)| *len as u64).sum();
    let mut report = Verified { chunks: chunks.len() as u64, bytes, ..Verified::default() };
    let mut rest = chunks.iter().peekable();
    while hub.state.lock().ready.contains(tier)
        && let Some(&(key, len)) = rest.next()
    {
        // As in a load, only the first buffer of a batch is waited for.
        let Some(into) = room::reserve(&hub, len, Need::Load).await else {
            report.unreadable += 1;
            continue;
        };
        let mut reads = vec![Read { key, into }];
        while let Some(&&(key, len)) = rest.peek()
            && let Ok(into) = hub.pool.reserve(len)
        {
            reads.push(Read { key, into });
            rest.next();
        }
        let batch = {
            let mut state = hub.state.lock();
            // What has been evicted or stored anew in the meantime is not missing.
            let queue = &state.lanes[tier].queue;
            reads.retain(|Read { key, .. }| {
                state.index.holders(key).contains(tier) && queue.unwritten(key).is_none()
            });
            reads.into_iter().map(|read| Flight::book(&mut state, tier, read, None)).collect()
        };
        for result in fly(hub.clone(), tier, batch).await {
            match result {
                Ok(Some(_)) => {}
                Ok(None) => report.missing += 1,
                Err(error) if error.kind() == ErrorKind::Damaged => report.damaged += 1,
                Err(_) => report.unreadable += 1,
            }
        }
    }
    report.unreadable += rest.count() as u64;
    report
}
