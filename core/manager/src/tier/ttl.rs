//! Frees what has outlived a tier's `ttl`, also while no request comes.

use std::{sync::Arc, time::Duration};

use crate::hub::Hub;

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn follow_ttl(hub: Arc<Hub>, tier: usize) {
    while tokio::time::timeout(INTERVAL, hub.closing.wait()).await.is_err() {
        while hub.state.lock().drop_overdue(tier) {
            tokio::task::yield_now().await;
        }
    }
}
