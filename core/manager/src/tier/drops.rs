//! Takes out of the index what a backend says that it has dropped by itself.

use std::{sync::Arc, time::Duration};

use kvrack_backend::Reason;

use crate::hub::Hub;

const INTERVAL: Duration = Duration::from_secs(1);
/// How many leave the index in one hold of the lock, and how many holds make a round.
const STRIDE: usize = 1024;

pub(crate) async fn follow_drops(hub: Arc<Hub>, tier: usize) {
    while tokio::time::timeout(INTERVAL, hub.closing.wait()).await.is_err() {
        for _ in 0..STRIDE {
            let keys = hub.tiers[tier].backend.dropped(STRIDE);
            if keys.is_empty() {
                break;
            }
            {
                let mut state = hub.state.lock();
                for key in keys {
                    // Otherwise the news is of an earlier record.
                    if state.lanes[tier].queue.unwritten(&key).is_none() {
                        state.discard(tier, key, Reason::Missing);
                    }
                }
            }
            tokio::task::yield_now().await;
        }
    }
}
