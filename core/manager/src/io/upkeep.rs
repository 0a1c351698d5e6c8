//! The tasks that keep a tier's part of the index true while no request comes.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{Key, Reason};
use tokio::{task::yield_now, time::timeout};

use crate::{
    expiry,
    hub::Hub,
    outage,
    state::BATCH,
    tier::{Access, blocking},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The most dropped records that leave the index in one round.
const ROUND: usize = 1 << 20;

/// The least time between two rounds of questions to a store that loses records.
const LOSS_PAUSE: Duration = Duration::from_secs(10);

/// Frees what has outlived a tier's `ttl`, and forgets old answers of a shared tier.
pub(crate) async fn follow_expiry(hub: Arc<Hub>, tier: usize) {
    while timeout(INTERVAL, hub.closing.wait()).await.is_err() {
        while expiry::expire(&mut hub.state.lock(), tier) {
            yield_now().await;
        }
    }
}

/// Ends the pins of handovers, and frees transient chunks.
pub(crate) async fn follow_handovers(hub: Arc<Hub>) {
    while timeout(INTERVAL, hub.closing.wait()).await.is_err() {
        while expiry::expire_handovers(&mut hub.state.lock()) {
            yield_now().await;
        }
    }
}

/// Takes out of the index what a backend says that it has dropped by itself.
pub(crate) async fn follow_drops(hub: Arc<Hub>, tier: usize) {
    let batch = BATCH.min(hub.tiers[tier].max_batch());
    while timeout(INTERVAL, hub.closing.wait()).await.is_err() {
        for _ in 0..ROUND / batch {
            // A bypassed tier keeps its news until it is back.
            let is_in_use =
                hub.closing.get().is_none() && hub.state.lock().readable().contains(tier);
            let keys = if is_in_use { hub.tiers[tier].backend.dropped(batch) } else { Vec::new() };
            if keys.is_empty() {
                break;
            }
            discard_absent(&hub, tier, keys).await;
            yield_now().await;
        }
    }
}

/// A local store that has lost one record may have lost many, as with one of its drives. So it is
/// asked for all of them, and lookups stop counting on those that are gone.
pub(crate) async fn follow_losses(hub: Arc<Hub>, tier: usize) {
    let (missed, batch) =
        (hub.state.lock().traffic[tier].reads.missed.clone(), hub.tiers[tier].max_batch());
    let pause = async || timeout(LOSS_PAUSE, hub.closing.wait()).await.is_err();
    loop {
        tokio::select! {
            () = missed.notified() => {}
            _ = hub.closing.wait() => return,
        }
        let held = hub.walk(|state, id| {
            let entries = state.index.entries();
            let is_held = (entries.rank(id).holders() & state.readable()).contains(tier);
            entries.key(id).filter(|_| is_held)
        });
        for keys in held {
            for keys in keys.chunks(batch) {
                discard_absent(&hub, tier, keys.to_vec()).await;
            }
            yield_now().await;
        }
        if !pause().await {
            return;
        }
    }
}

/// The news may be of an earlier record under the same key, so the backend is asked. A key that it
/// gives no answer for stays until a read misses it.
async fn discard_absent(hub: &Hub, tier: usize, mut keys: Vec<Key>) {
    // A record is rightly absent while its put is under way, before the question or after.
    let names = {
        let mut state = hub.state.lock();
        keys.retain(|key| state.is_written(tier, key));
        state.traffic[tier].reads.questioned.extend(&keys);
        keys.iter().map(|key| state.record_key(tier, *key)).collect()
    };
    if keys.is_empty() {
        return;
    }
    let answers = hub.tiers[tier].contains(names).await;
    let mut state = hub.state.lock();
    outage::judge(&mut state, tier, Access::Lookup, &answers.result, answers.overdue.is_some());
    for (key, answer) in keys.into_iter().zip(answers.result) {
        let is_same_record = state.traffic[tier].reads.questioned.remove(&key);
        if answer == Ok(None) && is_same_record && state.is_written(tier, &key) {
            state.discard(tier, &key, Reason::Missing);
        }
    }
}

/// A retired segment's pages stay pinned until every backend has let go of them.
pub(crate) async fn follow_retirements(hub: Arc<Hub>) {
    let mut retirements = hub.pool.retirements();
    loop {
        tokio::select! {
            Ok(()) = retirements.changed() => {}
            _ = hub.closing.wait() => return,
        }
        for segments in hub.tiers.iter().map(|tier| tier.segments.clone()) {
            tokio::spawn(async move { segments.unregister_retired().await });
        }
    }
}

/// Saves the policies now and then, so that a crash loses little of what they have learnt.
pub(crate) async fn follow_policies(hub: Arc<Hub>) {
    const PERIOD: Duration = Duration::from_secs(300);
    while tokio::time::timeout(PERIOD, hub.closing.wait()).await.is_err() {
        save_policies(&hub).await;
    }
}

/// Writes each policy that has changed.
pub(crate) async fn save_policies(hub: &Hub) {
    for (tier, file, written) in hub.policy_files.lock().await.iter_mut() {
        let saved = {
            let state = hub.state.lock();
            state.check_sound().ok().and_then(|()| state.index.save_policy(*tier))
        };
        if let Some(bytes) = saved.filter(|bytes| bytes != written) {
            written.clone_from(&bytes);
            let file = file.clone();
            let _ = blocking(move || file.write(&bytes)).await;
        }
    }
}
