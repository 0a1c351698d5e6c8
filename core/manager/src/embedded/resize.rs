//! Changes a tier's capacity while it serves.
//!
//! A tier that grows gets its room first and its new limit after. One that shrinks gets the limit
//! first, and a task then works in rounds until the room is given back, whether or not anyone waits.
//! A later resize of the same tier ends that task, and takes over what it has left undone.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result, Storage, did_you_mean};
use tokio::{
    sync::{MutexGuard, OwnedMutexGuard},
    time::{sleep, timeout},
};

use super::moves::{Leaving, move_out};
use crate::{
    Resized,
    config::check_memory,
    hub::{Hub, Turn, closed},
    tier::{Tier, blocking, within},
};

/// The pause between rounds doubles from the one to the other.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The work of one resize.
struct Job {
    hub: Arc<Hub>,
    tier: usize,
    generation: u64,
    evicted: Arc<AtomicU64>,
    /// How things stood when a search for chunks to move last found none.
    searched: Option<Leaving>,
}

pub(super) async fn resize(
    hub: &Arc<Hub>,
    name: &str,
    capacity: u64,
    patience: Duration,
) -> Result<Resized> {
    let tier = find(hub, name)?;
    let resized = resize_tier(hub, tier, capacity, patience).await;
    resized.map_err(|error| hub.tiers[tier].blame(error))
}

async fn resize_tier(
    hub: &Arc<Hub>,
    tier: usize,
    capacity: u64,
    patience: Duration,
) -> Result<Resized> {
    let busy = || {
        let message = "another resize of it is under way; try again when that has ended";
        Error::new(ErrorKind::Timeout, message)
    };
    let _alone = hub.resizing[tier].caller.try_lock().map_err(|_| busy())?;
    // A shrink that has outlasted its caller gives way between two rounds.
    let turn = timeout(LONGEST_PAUSE, hub.resizing[tier].turn.clone().lock_owned()).await;
    let mut turn = turn.map_err(|_| busy())?;
    let (previous_bytes, shrinks) = (hub.tiers[tier].capacity(), capacity <= turn.agreed);
    {
        let mut growing = hub.growing.lock();
        check(hub, tier, capacity, &growing)?;
        if shrinks {
            hub.state.lock().set_capacity(tier, capacity, hub.window)?;
        } else {
            growing[tier] = capacity;
        }
    }
    turn.generation += 1;
    let (generation, evicted) = (turn.generation, Arc::<AtomicU64>::default());
    let mut job =
        Job { hub: hub.clone(), tier, generation, evicted: evicted.clone(), searched: None };
    let mut work = hub.runtime.spawn(async move {
        let result = if shrinks { job.shrink(turn).await } else { job.grow(turn, capacity).await };
        tokio::spawn(job.tidy());
        result
    });
    let ended = timeout(patience, &mut work).await.ok();
    let complete = ended.map(|ended| ended.map_err(|_| closed())?).transpose()?.is_some();
    let frees_pool = shrinks && hub.tiers[tier].keeps_pool_buffers();
    Ok(Resized {
        tier: hub.tiers[tier].name.to_string(),
        previous_bytes,
        capacity_bytes: capacity,
        evicted_chunks: evicted.load(Relaxed),
        complete,
        excess_bytes: hub.state.lock().excess(tier),
        retiring_bytes: if frees_pool { hub.pool.usage().retiring } else { 0 },
    })
}

fn find(hub: &Hub, name: &str) -> Result<usize> {
    let names: Vec<&str> = hub.tiers.iter().map(|tier| &*tier.name).collect();
    let exact = names.iter().position(|known| *known == name);
    exact.or_else(|| names.iter().position(|known| known.eq_ignore_ascii_case(name))).ok_or_else(
        || Error::input(format!("there is no tier {name:?}; {}", did_you_mean(name, &names))),
    )
}

/// Every refusal that can be known before anything changes.
fn check(hub: &Hub, number: usize, capacity: u64, growing: &[u64]) -> Result<()> {
    let tier = &hub.tiers[number];
    if tier.is_shared() {
        return Err(Error::input(
            "other hosts write this store too, so it has no capacity here; bound it by its own \
             means: a lifecycle rule, maxmemory or an expiry",
        ));
    }
    if !tier.info.resizable {
        return Err(Error::input(format!(
            "its backend, {}, cannot change its capacity while it runs; change the config and \
             restart",
            tier.type_name
        )));
    }
    tier.check_capacity(capacity)?;
    tier.quotas.as_ref().map(|quotas| quotas.resolve(capacity)).transpose()?;
    let in_ram = |tier: &Tier| matches!(tier.info.storage, Storage::Pool | Storage::Memory);
    if in_ram(tier) && capacity > tier.capacity() {
        let other = |it: usize| hub.tiers[it].capacity().max(growing[it]);
        let size = |it: usize| if it == number { capacity } else { other(it) };
        let sizes = hub.tiers_where(in_ram).iter().map(|it| (&*hub.tiers[it].name, size(it)));
        check_memory(hub.staging, sizes)?;
    }
    let state = hub.state.lock();
    match (state.closed, state.ready.contains(number)) {
        (true, _) => Err(closed()),
        (_, false) => Err(state.unavailable(number)),
        _ => Ok(()),
    }
}

impl Job {
    async fn grow(&self, mut turn: OwnedMutexGuard<Turn>, capacity: u64) -> Result<()> {
        let (hub, tier) = (&self.hub, self.tier);
        let grown = async {
            resize_backend(&hub.tiers[tier], capacity).await?;
            // Until the tier has its capacity, another's resize would take the room back.
            let _pool = self.lock_pool().await;
            resize_pool(hub, tier, capacity).await?;
            turn.agreed = capacity;
            hub.state.lock().set_capacity(tier, capacity, hub.window)
        };
        let result = grown.await;
        hub.growing.lock()[tier] = 0;
        result.inspect_err(|error| failed(&hub.tiers[tier], error))
    }

    async fn shrink(&mut self, mut turn: OwnedMutexGuard<Turn>) -> Result<()> {
        let (hub, tier, mut pause) = (self.hub.clone(), self.tier, FIRST_PAUSE);
        while turn.generation == self.generation {
            match self.round(&mut turn.agreed).await {
                Ok(true) => break,
                Ok(false) => drop(turn),
                Err(error) => {
                    failed(&hub.tiers[tier], &error);
                    let _pool = self.lock_pool().await;
                    hub.state.lock().set_capacity(tier, turn.agreed, hub.window)?;
                    resize_pool(&hub, tier, turn.agreed).await?;
                    return Err(error.context("it keeps its capacity, but not what was evicted"));
                }
            }
            tokio::select! {
                () = sleep(pause) => pause = LONGEST_PAUSE.min(pause * 2),
                _ = hub.closing.wait() => return Err(closed()),
            }
            turn = hub.resizing[tier].turn.clone().lock_owned().await;
        }
        Ok(())
    }

    /// Shrinks to the capacity that the tier has ended up with. A growth may have taken the place
    /// of an unfinished shrink, and a pool that fails to grow may make occupied segments leave.
    async fn tidy(mut self) {
        let turn = self.hub.resizing[self.tier].turn.clone().lock_owned().await;
        let tier = &self.hub.tiers[self.tier];
        let is_retiring = tier.keeps_pool_buffers() && self.hub.pool.usage().retiring > 0;
        if is_retiring || tier.capacity() != turn.agreed {
            // It logs a failure, and nobody else is there to hear of one.
            let _ = self.shrink(turn).await;
        }
    }

    /// Gives back all that nothing holds now, and says whether that was all.
    async fn round(&mut self, agreed: &mut u64) -> Result<bool> {
        let (hub, number) = (&self.hub.clone(), self.tier);
        let (tier, heirs) = (&hub.tiers[number], hub.state.lock().heirs(number));
        let stride = if heirs.is_empty() { u64::MAX } else { hub.window };
        loop {
            let chunks = hub.state.lock().shed(number, stride);
            if chunks == 0 {
                break;
            }
            self.evicted.fetch_add(chunks, Relaxed);
            hub.settle(heirs).await;
            tokio::task::yield_now().await;
        }
        let (capacity, excess) = (tier.capacity(), hub.state.lock().excess(number));
        if capacity != *agreed {
            hub.settle([number].into_iter().collect()).await;
        }
        // A tier that is bypassed has not made its removals.
        if capacity != *agreed && excess == 0 && hub.state.lock().ready.contains(number) {
            resize_backend(tier, capacity).await?;
            *agreed = capacity;
        }
        if !tier.keeps_pool_buffers() {
            return Ok(capacity == *agreed);
        }
        let _pool = hub.resizing_pool.lock().await;
        // Leased chunks keep their room, and so take none from the staging area.
        let resized = resize_pool(hub, number, capacity + excess).await;
        let is_vacated = vacate(hub, &mut self.searched).await?;
        resized.map(|()| is_vacated && capacity == *agreed)
    }

    async fn lock_pool(&self) -> Option<MutexGuard<'_, ()>> {
        match self.hub.tiers[self.tier].keeps_pool_buffers() {
            true => Some(self.hub.resizing_pool.lock().await),
            false => None,
        }
    }
}

/// Empties the pool's leaving segments, and says whether everyone has let go of them.
async fn vacate(hub: &Arc<Hub>, searched: &mut Option<Leaving>) -> Result<bool> {
    let sweep = || {
        let pool = hub.pool.clone();
        blocking(move || pool.sweep())
    };
    // The empty ones go first, since moving the rest may take a new segment.
    let is_empty = sweep().await? || {
        move_out(hub, searched).await?;
        sweep().await?
    };
    Ok(is_empty && hub.pool.usage().retiring == 0)
}

/// It may have much to move, so the tier's `timeout` does not bind it. The caller has a deadline.
async fn resize_backend(tier: &Tier, capacity: u64) -> Result<()> {
    let backend = tier.backend.clone();
    within(Duration::MAX, async move { backend.resize(capacity).await }).await.result
}

/// Makes the pool as large as it has to be for `tier` to take `bytes`.
async fn resize_pool(hub: &Hub, tier: usize, bytes: u64) -> Result<()> {
    if !hub.tiers[tier].keeps_pool_buffers() {
        return Ok(());
    }
    let others = hub.tiers_where(Tier::keeps_pool_buffers).iter().filter(|other| *other != tier);
    let size = |other: usize| hub.tiers[other].capacity() + hub.state.lock().excess(other);
    let capacity = others.map(size).fold(hub.staging.saturating_add(bytes), u64::saturating_add);
    let pool = hub.pool.clone();
    blocking(move || pool.resize(capacity)).await?
}

/// The caller may have left by now.
fn failed(tier: &Tier, error: &Error) {
    tracing::warn!("tier {:?} was not resized: {error}", tier.name);
}
