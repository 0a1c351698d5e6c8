//! Changes a tier's capacity while it serves.
//!
//! A tier that grows gets its room first and its new limit after. One that shrinks gets the limit
//! first, and a task then works in rounds until the room is given back, whether or not anyone waits.
//! A later resize of the same tier ends that task, and takes over what it has left undone.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed},
        },
    },
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Key, Result, Storage, did_you_mean, show_size};
use kvrack_config::check_memory;
use kvrack_index::TierSet;
use kvrack_memory::Usage;
use tokio::{
    sync::{Mutex, MutexGuard, OwnedMutexGuard},
    task::yield_now,
    time::{sleep, timeout},
};

use crate::{
    hub::Hub,
    io::{self, Need},
    outage,
    state::{BATCH, State, closed},
    status::Resized,
    tier::{Tier, blocking, pass_over, within},
};

/// The pause between rounds doubles from the one to the other.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Orders the resizes of the tiers and of the pool.
pub(super) struct Resizer {
    hub: Arc<Hub>,
    /// For each tier: held for as long as the caller of a resize waits, and by whoever works on one.
    turns: Vec<(Mutex<()>, Arc<Mutex<Turn>>)>,
    /// Held by whoever changes the pool's capacity or empties its leaving segments.
    pool: Mutex<Searched>,
    /// What each tier is growing to, or 0. It is taken before the state's lock.
    growing: kvrack_lock::Mutex<Vec<u64>>,
    /// What the pool has beyond its usual size, in place of memory that stalled clients hold.
    replacement: AtomicU64,
}

struct Turn {
    /// The capacity that the backend has agreed to.
    agreed: u64,
    /// The number of the latest resize, which alone may go on.
    generation: u64,
}

/// The work of one resize.
struct Job {
    resizer: Arc<Resizer>,
    tier: usize,
    generation: u64,
    evicted: Arc<AtomicU64>,
}

/// The pool's capacity, its retiring bytes and its late_arrivals when a search for chunks to move last
/// found none. While they stay the same, the leaving segments gain no cached chunk.
type Searched = Option<[u64; 3]>;

impl Resizer {
    pub(super) fn new(hub: Arc<Hub>) -> Arc<Self> {
        let turn = |tier: &Tier| Turn { agreed: tier.capacity(), generation: 0 };
        let turns =
            hub.tiers.iter().map(|tier| (Mutex::new(()), Arc::new(turn(tier).into()))).collect();
        let growing = vec![0; hub.tiers.len()].into();
        Arc::new(Self { hub, turns, pool: Mutex::new(None), growing, replacement: 0.into() })
    }

    pub(super) async fn resize(
        self: &Arc<Self>,
        name: &str,
        capacity: u64,
        limit: Duration,
    ) -> Result<Resized> {
        let tier = find(&self.hub, name)?;
        let resized = resize_tier(self, tier, capacity, limit).await;
        resized.map_err(|error| self.hub.tiers[tier].blame(error))
    }

    /// Call it again until the pool has nothing left that is retiring.
    pub(super) async fn replace_memory(&self, bytes: u64) -> Result<()> {
        let (hub, mut searched) = (&self.hub, self.pool.lock().await);
        let tiers = hub.tiers.iter().filter(|tier| takes_ram(tier));
        if bytes > self.replacement.load(Relaxed) {
            check_memory(hub.staging + bytes, tiers.map(|tier| (&*tier.name, tier.capacity())))?;
        }
        if self.replacement.swap(bytes, Relaxed) != bytes {
            self.resize_pool(None).await?;
        }
        if hub.pool.usage().retiring > 0 {
            vacate(hub, &mut searched).await?;
        }
        Ok(())
    }

    /// For a pool that has come from another manager.
    pub(super) async fn fit_pool(&self) -> Result<()> {
        let _pool = self.pool.lock().await;
        self.resize_pool(None).await
    }

    /// Makes the pool as large as it has to be, if one RAM tier takes these bytes.
    async fn resize_pool(&self, changed: Option<(usize, u64)>) -> Result<()> {
        let (hub, pool) = (&self.hub, self.hub.pool.clone());
        if changed.is_some_and(|(tier, _)| !hub.tiers[tier].is_ram()) {
            return Ok(());
        }
        // The pool may be another manager's by now.
        hub.state.lock().check_open()?;
        let size = |tier: usize| match changed {
            Some((changed, bytes)) if changed == tier => bytes,
            _ => hub.state.lock().index.space(tier).limit(),
        };
        let staging = hub.staging.saturating_add(self.replacement.load(Relaxed));
        let capacity =
            hub.tiers_where(Tier::is_ram).iter().map(size).fold(staging, u64::saturating_add);
        blocking(move || pool.resize(capacity)).await??;
        hub.pool.preallocated().await;
        Ok(())
    }
}

async fn resize_tier(
    resizer: &Arc<Resizer>,
    tier: usize,
    capacity: u64,
    limit: Duration,
) -> Result<Resized> {
    let (hub, (caller, turn)) = (&resizer.hub, &resizer.turns[tier]);
    let busy = || {
        let message = "another resize of it is under way; try again when that has ended";
        Error::new(ErrorKind::Timeout, message)
    };
    let _alone = caller.try_lock().map_err(|_| busy())?;
    // A shrink that has outlasted its caller gives way between two rounds.
    let turn = timeout(LONGEST_PAUSE, turn.clone().lock_owned()).await;
    let mut turn = turn.map_err(|_| busy())?;
    let (previous_bytes, shrinks) = (hub.tiers[tier].capacity(), capacity <= turn.agreed);
    {
        let mut growing = resizer.growing.lock();
        check(hub, tier, capacity, &growing)?;
        if shrinks {
            set_capacity(hub, tier, capacity)?;
        } else {
            growing[tier] = capacity;
        }
    }
    turn.generation += 1;
    let (generation, evicted) = (turn.generation, Arc::<AtomicU64>::default());
    let job = Job { resizer: resizer.clone(), tier, generation, evicted: evicted.clone() };
    let mut work = hub.runtime.spawn(async move {
        let result = if shrinks { job.shrink(turn).await } else { job.grow(turn, capacity).await };
        tokio::spawn(job.tidy());
        result
    });
    let ended = timeout(limit, &mut work).await.ok();
    let complete = ended.map(|ended| ended.map_err(|_| closed())?).transpose()?.is_some();
    let frees_pool = shrinks && hub.tiers[tier].is_ram();
    Ok(Resized {
        tier: hub.tiers[tier].name.to_string(),
        previous_bytes,
        capacity_bytes: capacity,
        evicted_chunks: evicted.load(Relaxed),
        complete,
        excess_bytes: excess(hub, tier),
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
             means: a lifecycle rule, maxmemory, an expiry or max_size",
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
    if takes_ram(tier) && capacity > tier.capacity() {
        let other = |it: usize| hub.tiers[it].capacity().max(growing[it]);
        let size = |it: usize| if it == number { capacity } else { other(it) };
        let sizes = hub.tiers_where(takes_ram).iter().map(|it| (&*hub.tiers[it].name, size(it)));
        check_memory(hub.staging, sizes)?;
    }
    let state = hub.state.lock();
    state.check_open()?;
    let (pinned, limit) = (state.index.space(number).pinned().bytes(), tier.pin_limit(capacity));
    if pinned > limit {
        let [pinned, limit] = [pinned, limit].map(show_size);
        return Err(Error::input(format!(
            "pins hold {pinned} of it, and at that capacity they may hold {limit}; unpin some"
        )));
    }
    if state.writable().contains(number) {
        Ok(())
    } else {
        Err(outage::unavailable(&state, number))
    }
}

fn takes_ram(tier: &Tier) -> bool {
    matches!(tier.info.storage, Storage::Pool | Storage::Memory)
}

impl Job {
    async fn grow(&self, mut turn: OwnedMutexGuard<Turn>, capacity: u64) -> Result<()> {
        let (hub, tier) = (&self.resizer.hub, self.tier);
        let grown = async {
            resize_backend(&hub.tiers[tier], capacity).await?;
            // Until the tier has its capacity, another's resize would take the room back.
            let _pool = self.lock_pool().await;
            self.resizer.resize_pool(Some((tier, capacity))).await?;
            turn.agreed = capacity;
            set_capacity(hub, tier, capacity)
        };
        let result = grown.await;
        self.resizer.growing.lock()[tier] = 0;
        result.inspect_err(|error| failed(&hub.tiers[tier], error))
    }

    async fn shrink(&self, mut turn: OwnedMutexGuard<Turn>) -> Result<()> {
        let (resizer, tier, mut pause) = (self.resizer.clone(), self.tier, FIRST_PAUSE);
        let hub = &resizer.hub;
        while turn.generation == self.generation {
            match self.round(&mut turn.agreed).await {
                Ok(true) => break,
                Ok(false) => drop(turn),
                Err(error) => {
                    failed(&hub.tiers[tier], &error);
                    let _pool = self.lock_pool().await;
                    set_capacity(hub, tier, turn.agreed)?;
                    resizer.resize_pool(Some((tier, turn.agreed))).await?;
                    return Err(error.context("it keeps its capacity, but not what was evicted"));
                }
            }
            tokio::select! {
                () = sleep(pause) => pause = LONGEST_PAUSE.min(pause * 2),
                _ = hub.closing.wait() => return Err(closed()),
            }
            turn = resizer.turns[tier].1.clone().lock_owned().await;
        }
        Ok(())
    }

    /// Shrinks to the capacity that the tier has ended up with. A growth may have taken the place
    /// of an unfinished shrink, and a pool that fails to grow may make occupied segments leave.
    async fn tidy(self) {
        let turn = self.resizer.turns[self.tier].1.clone().lock_owned().await;
        let (hub, tier) = (&self.resizer.hub, &self.resizer.hub.tiers[self.tier]);
        let is_retiring = tier.is_ram() && hub.pool.usage().retiring > 0;
        if is_retiring || tier.capacity() != turn.agreed {
            // It logs a failure, and nobody else is there to hear of one.
            let _ = self.shrink(turn).await;
        }
    }

    /// Gives back all that nothing holds now, and says whether that was all.
    async fn round(&self, agreed: &mut u64) -> Result<bool> {
        let (resizer, number) = (&self.resizer.clone(), self.tier);
        let (hub, tier) = (&resizer.hub, &resizer.hub.tiers[number]);
        loop {
            let (chunks, below) = shed(hub, &mut hub.state.lock(), number);
            if chunks == 0 {
                break;
            }
            self.evicted.fetch_add(chunks, Relaxed);
            hub.settle(below).await;
            yield_now().await;
        }
        let (capacity, excess) = (tier.capacity(), excess(hub, number));
        if capacity != *agreed {
            hub.settle(TierSet::only(number)).await;
        }
        // A tier that is bypassed has not made its removals.
        if capacity != *agreed && excess == 0 && hub.state.lock().writable().contains(number) {
            resize_backend(tier, capacity).await?;
            *agreed = capacity;
        }
        if !tier.is_ram() {
            return Ok(capacity == *agreed);
        }
        let mut searched = resizer.pool.lock().await;
        // Leased chunks keep their room, and so take none from the staging area.
        let resized = resizer.resize_pool(Some((number, capacity + excess))).await;
        let is_vacated = vacate(hub, &mut searched).await?;
        resized.map(|()| is_vacated && capacity == *agreed)
    }

    async fn lock_pool(&self) -> Option<MutexGuard<'_, Searched>> {
        match self.resizer.hub.tiers[self.tier].is_ram() {
            true => Some(self.resizer.pool.lock().await),
            false => None,
        }
    }
}

/// Gives a tier a new capacity. What it holds beyond that stays until it is [shed](shed).
fn set_capacity(hub: &Hub, tier: usize, capacity: u64) -> Result<()> {
    let quotas = hub.tiers[tier].quotas.as_ref().map(|it| it.resolve(capacity)).transpose()?;
    let mut state = hub.state.lock();
    hub.tiers[tier].set_capacity(capacity);
    state.index.resize(tier, capacity, quotas);
    state.index.limit_pins(tier, hub.tiers[tier].pin_limit(capacity));
    state.size_queues(hub.window);
    Ok(())
}

/// Evicts some of what a tier holds beyond its capacity. It gives the number of records, and the
/// tiers that they were demoted to, which the caller lets catch up.
fn shed(hub: &Hub, state: &mut State, tier: usize) -> (u64, TierSet) {
    let (capacity, below) =
        (hub.tiers[tier].capacity(), state.reached_by(TierSet::only(tier)) - TierSet::only(tier));
    let (before, mut freed) = (state.index.space(tier).records(), 0);
    for _ in 0..BATCH {
        if state.index.space(tier).used() <= capacity || (freed >= hub.window && !below.is_empty())
        {
            break;
        }
        let Some(victim) = state.index.surplus(tier) else { break };
        freed += state.evict(tier, victim, hub.all_tiers()) as u64;
    }
    state.index.resize(tier, capacity, None);
    (before - state.index.space(tier).records(), below)
}

/// What a tier may still hold beyond its capacity, since it could not be shed yet.
fn excess(hub: &Hub, tier: usize) -> u64 {
    hub.state.lock().index.space(tier).limit().saturating_sub(hub.tiers[tier].capacity())
}

/// Empties the pool's leaving segments, and says whether everyone has let go of them.
async fn vacate(hub: &Arc<Hub>, searched: &mut Searched) -> Result<bool> {
    let sweep = || {
        let pool = hub.pool.clone();
        blocking(move || pool.sweep())
    };
    // The empty ones go first, since moving the rest may take a new segment.
    let is_empty = sweep().await? || {
        move_out(hub, searched).await?;
        sweep().await?
    };
    hub.pool.preallocated().await;
    Ok(is_empty && hub.pool.usage().retiring == 0)
}

/// Moves the cached chunks out of the segments that are leaving the pool. One that is still being
/// written, or that finds no room, is left for a later call.
///
/// A search reads the whole index, so one that has found nothing is not repeated until it could
/// find more.
async fn move_out(hub: &Arc<Hub>, searched: &mut Searched) -> Result<()> {
    let Usage { capacity, retiring, .. } = hub.pool.usage();
    let now = Some([capacity, retiring, hub.late_arrivals.load(Acquire)]);
    if mem::replace(searched, now) == now {
        return Ok(());
    }
    for tier in hub.tiers_where(Tier::is_ram).iter() {
        let shared = hub.clone();
        let leaving = move || -> Vec<Key> {
            let is_leaving = |key: &Key| {
                shared.tiers[tier]
                    .peek_unaudited(key)
                    .is_some_and(|old| shared.pool.is_leaving(&old))
            };
            shared.records_in(tier).map(|meta| meta.key).filter(is_leaving).collect()
        };
        for key in blocking(leaving).await? {
            *searched = None;
            let Some(old) = io::movable(hub, tier, &key) else { continue };
            let Some(new) = io::reserve(hub, old.len(), Need::Load).await else { break };
            let (hub, len) = (hub.clone(), old.len() as u64);
            let copy = move || io::relocate(&hub, tier, key, &old, Some(new), TierSet::NONE);
            pass_over(len, false, copy).await?;
            yield_now().await;
        }
    }
    Ok(())
}

/// It may have much to move, so the tier's `timeout` does not bind it. The caller has a deadline.
async fn resize_backend(tier: &Tier, capacity: u64) -> Result<()> {
    let backend = tier.backend.clone();
    within(Duration::MAX, async move { backend.resize(capacity).await }).await.result
}

/// The caller may have left by now.
fn failed(tier: &Tier, error: &Error) {
    if error.kind() != ErrorKind::Closed {
        tracing::warn!("tier {:?} was not resized: {error}", tier.name);
    }
}
