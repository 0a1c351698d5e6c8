//! Takes out of the index what a backend says that it has dropped by itself.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{Key, Reason};

use crate::{
    hub::Hub,
    state::{STRIDE, State},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The most that leave the index in one round.
const ROUND: usize = 1 << 20;

pub(crate) async fn follow_drops(hub: Arc<Hub>, tier: usize) {
    let rounds = async {
        loop {
            tokio::time::sleep(INTERVAL).await;
            round(&hub, tier).await;
        }
    };
    tokio::select! {
        () = rounds => {}
        _ = hub.closing.wait() => {}
    }
}

async fn round(hub: &Hub, tier: usize) {
    let stride = STRIDE.min(hub.tiers[tier].max_batch());
    for _ in 0..ROUND / stride {
        // A bypassed tier keeps its news until it is back.
        if !hub.state.lock().ready.contains(tier) {
            return;
        }
        let keys = hub.tiers[tier].backend.dropped(stride);
        if keys.is_empty() {
            return;
        }
        discard_absent(hub, tier, keys).await;
        tokio::task::yield_now().await;
    }
}

/// The news may be of an earlier record under the same key, so the backend is asked. A key that it
/// gives no answer for stays until a read misses it.
async fn discard_absent(hub: &Hub, tier: usize, mut keys: Vec<Key>) {
    // A record is rightly absent while its put is under way, before the question or after.
    let is_written = |state: &State, key: &Key| {
        state.index.holders(key).contains(tier) && state.lanes[tier].queue.unwritten(key).is_none()
    };
    {
        let state = hub.state.lock();
        keys.retain(|key| is_written(&state, key));
    }
    if keys.is_empty() {
        return;
    }
    let answers = hub.tiers[tier].contains(keys.clone()).await;
    let mut state = hub.state.lock();
    if answers.result.iter().any(Result::is_err) {
        state.judge(tier, &answers.result, answers.overdue.is_some());
    }
    for (key, answer) in keys.into_iter().zip(answers.result) {
        if answer == Ok(None) && is_written(&state, &key) {
            state.discard(tier, key, Reason::Missing);
        }
    }
}
