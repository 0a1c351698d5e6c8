//! Reads every record and checks it.

use std::{mem, sync::Arc};

use futures_util::{StreamExt, stream};
use kvrack_backend::{ErrorKind, Key, Read, Result};

use crate::{
    hub::Hub,
    io::{self, Need},
    outage,
    state::closed,
    status::Verified,
    tier::{Access, CALL_BYTES},
};

const CALLS_AT_ONCE: usize = 4;

/// Tiers that keep the pool's own buffers have no checksums, and are left out. So are shared
/// tiers, of which the index knows only a part.
pub(super) async fn verify(
    hub: &Arc<Hub>,
    mut progress: impl FnMut(u64, u64),
) -> Result<Vec<Verified>> {
    let tiers = hub.tiers_where(|tier| !tier.is_ram() && !tier.is_shared());
    let written = hub.queue_flushes(&mut hub.state.lock(), tiers, true);
    written.await;
    hub.state.lock().check_open()?;
    let mut work = Vec::new();
    for tier in tiers.iter() {
        let state = hub.state.lock();
        if state.traffic[tier].health.is_failing(Access::Scan) || state.released.contains(tier) {
            return Err(hub.tiers[tier].blame(outage::unavailable(&state, tier)));
        }
        drop(state);
        work.push((
            tier,
            hub.records_in(tier).map(|meta| (meta.key, meta.len)).collect::<Vec<_>>(),
        ));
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
            mem::take(&mut hub.state.lock().traffic[tier].counters.lost_at_start),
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
    while hub.state.lock().readable().contains(tier)
        && let Some(&(key, len)) = rest.next()
    {
        // As in a load, only the first buffer of a batch is waited for.
        let Some(into) = io::reserve(&hub, len, Need::Load).await else {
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
        // What has been evicted or stored anew in the meantime is not missing.
        for result in io::read_all(&hub, tier, reads).await {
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
