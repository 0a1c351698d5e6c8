//! Tries a bypassed tier with the kind of call that failed, so that no request has to find out.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{BufferMut, Error, ErrorKind, Header, Read, Reason, Record, Result};

use super::{marks::read_marks, reader::count_until_ended, recovery::recover};
use crate::{
    expiry,
    hub::Hub,
    outage,
    tier::{Access, Outcome, PROBE_KEY, Tier},
};

const PROBE_BYTES: usize = 1;

pub(super) async fn probe(hub: &Arc<Hub>, tier: usize, pause: Duration) {
    tokio::time::sleep(pause).await;
    let could_read = hub.state.lock().readable().contains(tier);
    for access in [Access::Scan, Access::Lookup, Access::Read, Access::Write] {
        if !hub.state.lock().traffic[tier].health.is_failing(access) {
            continue;
        }
        let result = match access {
            Access::Scan => recover(hub, tier).await,
            Access::Lookup => hub.tiers[tier].ping().await,
            Access::Read => read(hub, tier).await,
            Access::Write if hub.state.lock().traffic[tier].queue.is_held_up() => {
                Err(Error::new(ErrorKind::Timeout, "earlier writes have still not ended"))
            }
            Access::Write => write(&hub.tiers[tier], false).await,
        };
        // No request may reach a shared store before what was cleared meanwhile is known.
        let result = match result {
            Ok(()) if hub.tiers[tier].is_shared() && access != Access::Scan => {
                read_marks(hub, tier).await
            }
            result => result,
        };
        if let Err(error) = result {
            outage::note_error(&mut hub.state.lock(), tier, &error);
            break;
        }
        // A shared store may have come back empty.
        if hub.tiers[tier].is_shared() {
            forget_shared(hub, tier).await;
        }
        outage::heal(&mut hub.state.lock(), tier, access);
    }
    let mut state = hub.state.lock();
    let (can_read, can_write) = (state.readable().contains(tier), state.writable().contains(tier));
    if can_write {
        state.retry_leftovers(tier, usize::MAX);
        // An earlier probe may have failed to remove its record.
        state.sweep(tier, PROBE_KEY);
    }
    drop(state);
    match (can_write, can_read && !could_read) {
        (true, _) => tracing::info!("tier {:?} is back", hub.tiers[tier].name),
        (false, true) => tracing::info!("tier {:?} serves reads again", hub.tiers[tier].name),
        (false, false) => {}
    }
}

/// Has a shared store asked again for all that it was known to have.
pub(crate) async fn forget_shared(hub: &Hub, tier: usize) {
    let forget = hub.walk(|state, id| {
        let key = state.index.entries().key(id).filter(|key| state.is_written(tier, key))?;
        match state.index.entries().is_leased(id.chunk) {
            true => expiry::mark_stale(state, tier, &key),
            false => state.remove(tier, id, Reason::Expired),
        }
        Some(())
    });
    for _ in forget {
        tokio::task::yield_now().await;
    }
}

/// Reads one of the tier's records. That one may be bad by itself, so the probe's own comes next.
async fn read(hub: &Arc<Hub>, number: usize) -> Result<()> {
    let tier = &hub.tiers[number];
    // Reads that have not ended still hold pool memory, and more of them would take it all.
    let unended = hub.state.lock().traffic[number].reads.bytes;
    if unended >= hub.window {
        return Err(Error::new(ErrorKind::Timeout, "earlier reads have still not ended"));
    } else if unended > 0 && !tier.read_only {
        return write(tier, true).await;
    }
    let mut sample = None;
    for batch in hub.walk(|state, id| {
        let key = state.index.entries().key(id).filter(|key| state.is_written(number, key))?;
        Some((state.record_key(number, key), state.index.entries().rank(id).bytes()))
    }) {
        sample = batch.first().copied();
        if sample.is_some() {
            break;
        }
        tokio::task::yield_now().await;
    }
    let sample = sample
        .filter(|_| unended == 0)
        .and_then(|(key, len)| Some((key, hub.pool.reserve(len).ok()?)));
    let (key, into) = sample.unwrap_or_else(|| (PROBE_KEY, BufferMut::zeroed(PROBE_BYTES)));
    let bytes = into.len() as u64;
    let get =
        tier.batch(1, |backend| async move { Ok(backend.get(vec![Read { key, into }]).await) });
    let Outcome { result, overdue, .. } = get.await;
    let has_hung = overdue.is_some();
    count_until_ended(hub, number, bytes, overdue);
    // A damaged record is an answer too.
    let error =
        result.into_iter().find_map(Result::err).filter(|it| it.kind() != ErrorKind::Damaged);
    match error {
        Some(error) if has_hung || tier.read_only => Err(error),
        Some(error) => write(tier, true).await.map_err(|_| error),
        None => Ok(()),
    }
}

/// Puts a small record, makes it durable, may read it back, and removes it.
async fn write(tier: &Tier, reads_back: bool) -> Result<()> {
    let (key, payload) = (PROBE_KEY, BufferMut::zeroed(PROBE_BYTES).seal());
    // A tier that is full has answered, and can evict. But it has nothing to read back.
    let may_be_full = !reads_back && !tier.is_shared();
    let probe = tier.call(|backend| async move {
        let put = backend.put(vec![Record { key, header: Header::default(), payload }]).await;
        let tried = async {
            let is_full = |error: &Error| error.kind() == ErrorKind::Full && may_be_full;
            put.into_iter()
                .filter(|it| !it.as_ref().is_err_and(is_full))
                .collect::<Result<()>>()?;
            backend.flush().await?;
            let reads = reads_back.then(|| Read { key, into: BufferMut::zeroed(PROBE_BYTES) });
            let found =
                if let Some(read) = reads { backend.get(vec![read]).await } else { Vec::new() };
            found.into_iter().try_for_each(|found| found.map(drop))
        };
        let result = tried.await;
        backend.remove(vec![key]).await;
        result
    });
    probe.await.result
}
