//! Takes cleared chunks out of the index, and their bytes out of the pool and the local stores.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Reason, Result};
use kvrack_chunk::Target;
use kvrack_index::{LEASE_TIME, RankId, TierSet};
use tokio::time::timeout;

use crate::{hub::Hub, marks::Marks, state::State, tier::Tier};

/// How far the index may run ahead of the backends, since each queued removal takes memory.
const BATCHES_AHEAD: u32 = 256;
/// A load or a store that was under way gives its buffers back after the clear. So the pool is wiped
/// again after each of these pauses.
const PAUSES: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(10), LEASE_TIME];

/// Changes the marks, after it has removed the chunks of every target that the change takes. It
/// gives their number, or `None` if the marks stay as they are. `change` may be called many times.
pub(crate) async fn mark(hub: &Arc<Hub>, change: impl Fn(&mut Marks)) -> Result<Option<u64>> {
    let (mut clearings, mut count) = (Vec::<Clearing>::new(), 0);
    loop {
        hub.state.lock().check_open()?;
        let old = hub.marks();
        let mut new = Marks::clone(&old);
        change(&mut new);
        let mut targets = new.new_since(&old);
        targets.retain(|target| !clearings.iter().any(|it| it.targets.contains(target)));
        if new == *old {
            return Ok(None);
        } else if !targets.is_empty() {
            let clearing = Clearing::begin(hub, targets);
            count += clearing.remove_all().await;
            clearings.push(clearing);
        } else if hub.swap_marks(&old, new) {
            break;
        }
    }
    if !clearings.is_empty() {
        hub.runtime.spawn(wipe_pool_later(hub.clone()));
    }
    Ok(Some(count))
}

/// While it lives, no chunk of its targets enters a tier or is loaded. So the index can be walked in
/// batches. The marks cannot come first, or a load could give a cleared chunk a new stamp.
struct Clearing<'a> {
    hub: &'a Hub,
    targets: Arc<BTreeSet<Target>>,
}

impl<'a> Clearing<'a> {
    fn begin(hub: &'a Hub, targets: BTreeSet<Target>) -> Self {
        let targets = Arc::new(targets);
        hub.state.lock().clearing.push(targets.clone());
        Self { hub, targets }
    }

    async fn remove_all(&self) -> u64 {
        let mut count = 0;
        for (number, removed) in (1..).zip(self.hub.walk(|state, id| self.remove(state, id))) {
            count += removed.len() as u64;
            tokio::task::yield_now().await;
            if number % BATCHES_AHEAD == 0 {
                self.hub.settle(self.hub.tiers_where(Tier::is_local_store)).await;
            }
        }
        count
    }

    fn remove(&self, state: &mut State, id: RankId) -> Option<()> {
        let entries = state.index.entries();
        entries.owner(id.chunk)?.targets().iter().find(|it| self.targets.contains(it))?;
        let (key, holders) = (entries.key(id)?, entries.rank(id).holders());
        let cached =
            (holders & state.ram()).iter().map(|it| self.hub.tiers[it].peek_unaudited(&key));
        let queued = state.unwritten(&key).map(|chunk| chunk.payload.clone());
        cached.flatten().chain(queued).for_each(|buffer| self.hub.pool.wipe_on_release(&buffer));
        holders.iter().for_each(|tier| state.remove(tier, id, Reason::Cleared));
        holders.fastest().map(drop)
    }
}

impl Drop for Clearing<'_> {
    fn drop(&mut self) {
        self.hub.state.lock().clearing.retain(|it| !Arc::ptr_eq(it, &self.targets));
    }
}

pub(crate) async fn wipe_pool_later(hub: Arc<Hub>) {
    for pause in PAUSES {
        if timeout(pause, hub.closing.wait()).await.is_ok() {
            return;
        }
        hub.pool.wipe().await;
    }
}

/// Waits until a local store has durably removed what has left the index, and has it wipe that.
pub(super) async fn erase(hub: &Hub, tier: usize) -> Result<()> {
    let flushed = hub.queue_flushes(&mut hub.state.lock(), TierSet::only(tier), false);
    flushed.await.into_iter().try_for_each(|(_, result)| result)?;
    let (is_writing, left) = {
        let traffic = &hub.state.lock().traffic[tier];
        (traffic.queue.has_stuck_keys(), traffic.leftovers.len())
    };
    if is_writing {
        Err(Error::new(ErrorKind::Timeout, "a late write has not ended"))
    } else if left > 0 {
        Err(Error::new(ErrorKind::Io, format!("it has failed to remove {left} records")))
    } else {
        hub.tiers[tier].wipe().await
    }
}
