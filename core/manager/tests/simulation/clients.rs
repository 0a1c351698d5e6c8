//! The callers of the manager. Each is a task that waits for its turn before every step.

use std::{fmt, ops::Range, pin::pin, time::Duration};

use fastrand::Rng;
use futures_util::future::join_all;
use kvrack_manager::{Builder, Lease, Manager, Scope, Wait};
use tokio::{sync::oneshot, time::timeout};

use crate::{
    catalog::{CATALOG, OWNERS, PROMPT_CHUNKS, Part, RecordId, owners_in, payload},
    oracle::{self, Owned},
    setup::{Setup, disk_capacity, one_of, ram_capacity},
    tally::Count,
    world::{Handle, Millis},
};

pub(crate) type ClientId = u64;

/// Timers round up, and each of an operation's may.
const TIMER_SLACK: Millis = 10;
/// How long a resize may wait for an earlier one to give way.
const RESIZE_HANDOVER: Millis = 1_000;

/// What one client does. A `prompt` is a position in the catalog.
#[derive(Clone, Debug)]
pub(crate) enum Job {
    /// Each rank stores its part at its own pace, but for one that is `absent`.
    Store {
        prompt: usize,
        chunks: Range<usize>,
        wait: Wait,
        absent: Option<usize>,
    },
    /// Looks a prompt up, and holds that lease while each rank loads its part of the hit.
    Load {
        prompt: usize,
        chunks: Range<usize>,
        borrows: bool,
    },
    /// One rank loads its part with no lookup.
    Claim {
        prompt: usize,
        rank: usize,
        chunks: Range<usize>,
        borrows: bool,
    },
    /// Loads every record that is owed, without waiting for turns.
    ReadBack,
    Flush,
    /// Everything, or this owner's model, or its tenant.
    Clear {
        owner: usize,
        reach: Reach,
    },
    Resize {
        tier: Owned,
        capacity: u64,
        patience: Millis,
    },
    Verify,
    Close,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reach {
    All,
    Model,
    Tenant,
}

impl Job {
    /// Many jobs keep to the `latest` prompt, so that they meet.
    pub(crate) fn draw(random: &mut Rng, setup: &Setup, latest: &mut usize) -> Self {
        if random.u8(..5) < 2 {
            *latest = random.usize(..CATALOG.prompts.len());
        }
        let (prompt, parts) = (*latest, &CATALOG.prompts[*latest].parts);
        let end = random.usize(1..=PROMPT_CHUNKS + 2).min(PROMPT_CHUNKS);
        let chunks = if random.u8(..4) == 0 { random.usize(..end) } else { 0 }..end;
        let (rank, borrows) = (random.usize(..parts.len()), random.u8(..4) == 0);
        match random.u8(..100) {
            ..38 => {
                let wait = one_of(random, &[Wait::ForRoom, Wait::Never]);
                let absent = (parts.len() > 1 && random.u8(..10) == 0).then_some(rank);
                Self::Store { prompt, chunks, wait, absent }
            }
            38..72 => Self::Load { prompt, chunks, borrows },
            72..81 => Self::Claim { prompt, rank, chunks, borrows },
            81..94 => Self::Flush,
            94..97 if !setup.has_clears => Self::Flush,
            94..97 => {
                let reaches = [Reach::All, Reach::Model, Reach::Model, Reach::Tenant];
                Self::Clear { owner: parts[0].owner, reach: one_of(random, &reaches) }
            }
            97.. => {
                let (tier, capacity) = match setup.ram.is_some() && random.u8(..3) > 0 {
                    true => (Owned::Ram, ram_capacity(random)),
                    false => (Owned::Disk, disk_capacity(random, setup.disk_may_evict)),
                };
                Self::Resize { tier, capacity, patience: one_of(random, &[5, 3_000]) }
            }
        }
    }
}

pub(crate) struct Client {
    pub(crate) id: ClientId,
    pub(crate) world: Handle,
    pub(crate) setup: Setup,
    pub(crate) takes_turns: bool,
}

/// A lease, and the time just before it was asked for.
struct Held {
    lease: Lease,
    since: Millis,
}

impl Client {
    pub(crate) async fn open(self, builder: Builder) {
        let manager = self.while_backends_answer("open", builder.open()).await.unwrap();
        self.world.lock().life.manager = Some(manager);
    }

    pub(crate) async fn run(self, manager: Manager, job: Job) {
        let manager = &manager;
        match job {
            Job::Store { prompt, chunks, wait, absent } => {
                let parts = CATALOG.prompts[prompt].parts.iter().enumerate();
                let present = parts.filter(|(rank, _)| Some(*rank) != absent);
                join_all(present.map(|(_, part)| self.store(manager, part, chunks.clone(), wait)))
                    .await;
            }
            Job::Load { prompt, chunks, borrows } => {
                self.look_up_and_load(manager, prompt, chunks, borrows).await;
            }
            Job::Claim { prompt, rank, chunks, borrows } => {
                let part = &CATALOG.prompts[prompt].parts[rank];
                let held = self.claim(manager, part, chunks.clone()).await;
                self.load(manager, &held, part, chunks, borrows).await;
            }
            Job::ReadBack => self.read_back(manager).await,
            Job::Flush => drop(self.flush("flush", manager.flush()).await),
            Job::Clear { owner, reach } => self.clear(manager, owner, reach).await,
            Job::Resize { tier, capacity, patience } => {
                self.resize(manager, tier, capacity, patience).await;
            }
            Job::Verify => {
                self.while_backends_answer("verify", manager.verify(|_, _| {})).await.unwrap();
            }
            Job::Close => drop(self.flush("close", manager.close()).await),
        }
    }

    async fn store(&self, manager: &Manager, part: &Part, chunks: Range<usize>, wait: Wait) {
        self.turn().await;
        let records = &part.records[chunks.clone()];
        self.log(format_args!("begins to store {records:?}"));
        let (began, generation) = (self.now(), self.world.lock().clears.generation(part.owner));
        let mut store = match manager.store(&part.chain, chunks, part.chunk_bytes, wait) {
            Ok(store) => store,
            Err(error) => return assert!(self.is_closing(), "a store was refused: {error}"),
        };
        // One timeout for room in the queues, and one for a buffer.
        let limit = 2 * self.setup.timeout;
        while let Some(mut slot) = self.within(limit, "a store", store.next()).await {
            let record = part.records[slot.index];
            slot.buffer.bytes_mut().unwrap().copy_from_slice(&payload(record, generation));
            self.turn().await;
            self.log(format_args!("commits [{record}]"));
            self.world.lock().clears.commit(record, generation);
            store.commit(slot);
            self.maybe_turn().await;
        }
        let finished = self.within(limit, "a store", store.finish()).await;
        self.log(format_args!("has stored {finished:?} of {records:?}"));
        assert!(finished.is_ok() || self.is_closing(), "a store failed: {finished:?}");
        // A lower count does not say which chunks it means.
        if finished == Ok(records.len()) {
            let mut world = self.world.lock();
            records.iter().for_each(|record| world.durability.accept(*record, began));
        }
    }

    async fn look_up_and_load(
        &self,
        manager: &Manager,
        prompt: usize,
        chunks: Range<usize>,
        borrows: bool,
    ) {
        let (prompt, since) = (&CATALOG.prompts[prompt], self.now());
        let chain = prompt.chain.prefix(chunks.end);
        let lease =
            self.within(self.setup.lookup_timeout, "a lookup", manager.lookup(&chain)).await;
        let ranks_of = |index| prompt.parts.iter().map(|part| part.records[index]).collect();
        let (asked, hit): (Vec<_>, _) = ((0..chunks.end).map(ranks_of).collect(), lease.chunks());
        self.check_hit(manager, &asked, hit, since);

        let held = Held { lease, since };
        if let [part] = &prompt.parts[..] {
            return self.load(manager, &held, part, chunks, borrows).await;
        }
        let chunks = chunks.start.min(hit)..hit;
        let load_part = async |part: &Part| {
            self.turn().await;
            let claimed = self.claim(manager, part, chunks.clone()).await;
            // The first lease keeps what has outlived a `ttl`, but no new one finds that.
            let ttl = [self.setup.ram_ttl, self.setup.disk_ttl].into_iter().flatten().min();
            let has_expired = ttl.is_some_and(|ttl| self.now() >= since + ttl);
            if !has_expired && let Some(missed) = part.records[..hit].get(claimed.lease.chunks()) {
                self.check_miss(manager, *missed, since);
            }
            self.load(manager, &claimed, part, chunks.clone(), borrows).await;
        };
        join_all(prompt.parts.iter().map(load_part).collect::<Vec<_>>()).await;
    }

    async fn claim(&self, manager: &Manager, part: &Part, chunks: Range<usize>) -> Held {
        let (since, claim) = (self.now(), manager.claim(&part.chain, chunks.clone()));
        let lease = self.within(self.setup.lookup_timeout, "a claim", claim).await;
        let asked: Vec<_> = part.records[chunks.clone()].iter().map(|it| vec![*it]).collect();
        self.check_hit(manager, &asked, lease.chunks().saturating_sub(chunks.start), since);
        Held { lease, since }
    }

    async fn load(
        &self,
        manager: &Manager,
        Held { lease, since }: &Held,
        part: &Part,
        chunks: Range<usize>,
        borrows: bool,
    ) {
        let Some(records) = part.records.get(chunks.start..lease.chunks()) else { return };
        let mut load = if borrows { lease.borrow(chunks) } else { lease.load(chunks) };
        // A buffer and a read, for each of two tiers.
        let limit = 4 * self.setup.timeout;
        self.turn().await;
        for &record in records {
            let (asked, floor) = (self.now(), self.world.lock().clears.floor(part.owner));
            let Some(chunk) = self.within(limit, "a load", load.next()).await else {
                self.log(format_args!("misses [{record}]"));
                // Clients that stand still may hold the whole pool for that long.
                if self.now() < asked + self.setup.timeout {
                    self.check_miss(manager, record, *since);
                }
                return;
            };
            self.log(format_args!("loads [{record}]"));
            let bytes = chunk.bytes().unwrap().to_vec();
            {
                let world = &mut *self.world.lock();
                oracle::check_loaded(world, record, &bytes, floor);
                let was_owed = oracle::is_owed_by_lease(world, record, *since);
                world.tally.add(Count::OwedByLease, was_owed);
                world.tally.add(Count::Borrowed, borrows);
            }
            self.maybe_turn().await;
            assert!(chunk.bytes().unwrap() == bytes, "record {record} changed in a client's hands");
        }
    }

    async fn read_back(&self, manager: &Manager) {
        for part in CATALOG.prompts.iter().flat_map(|prompt| &prompt.parts) {
            let is_owed = |record: &RecordId| self.world.lock().durability.is_owed(*record);
            let mut next = 0;
            while let Some(skipped) = part.records[next..].iter().position(is_owed) {
                let start = next + skipped;
                next = start + part.records[start..].iter().take_while(|it| is_owed(it)).count();
                let held = self.claim(manager, part, start..next).await;
                self.load(manager, &held, part, start..next, false).await;
            }
        }
    }

    /// Says whether it succeeded.
    pub(crate) async fn flush(
        &self,
        what: &str,
        flush: impl Future<Output = kvrack_backend::Result<()>>,
    ) -> bool {
        self.world.lock().durability.begin_flush(self.id);
        let result = self.while_backends_answer(what, flush).await;
        self.log(format_args!("ends its {what}: {:?}", result.as_ref().map_err(|it| it.kind())));
        oracle::end_flush(&mut self.world.lock(), self.id, result.is_ok());
        result.is_ok()
    }

    async fn clear(&self, manager: &Manager, owner: usize, reach: Reach) {
        let (model, _, salt) = OWNERS[owner];
        let scope = match reach {
            Reach::All => Scope::All,
            Reach::Model => Scope::Model(model.into()),
            Reach::Tenant => Scope::Tenant(salt.into()),
        };
        let numbers: Vec<_> = {
            let world = &mut *self.world.lock();
            oracle::excuse_scope(world, &scope);
            owners_in(&scope).map(|owner| (owner, world.clears.begin(owner))).collect()
        };
        let result = self.while_backends_answer("clear", manager.clear(scope.clone())).await;
        self.log(format_args!("ends its clear: {result:?}"));
        if let Err(error) = result {
            // One that could not erase the bytes holds all the same.
            let holds = error.to_string().contains("it serves none of the chunks");
            if self.is_closing() {
                return;
            }
            assert!(holds, "a clear failed: {error}");
        }
        let (now, world) = (self.now(), &mut *self.world.lock());
        oracle::excuse_scope(world, &scope);
        numbers.into_iter().for_each(|(owner, number)| world.clears.succeed(owner, number, now));
    }

    async fn resize(&self, manager: &Manager, tier: Owned, capacity: u64, patience: Millis) {
        self.world.lock().life.capacities.begin_resize(tier, capacity);
        if tier == Owned::Disk {
            self.world.lock().durability.begin_resize(capacity);
        }
        let resize = manager.resize(tier.name(), capacity, Duration::from_millis(patience));
        let result = self.within(patience + RESIZE_HANDOVER, "a resize", resize).await;
        let is_complete = result.map(|resized| resized.complete).map_err(|error| error.kind());
        self.log(format_args!("ends its resize: complete is {is_complete:?}"));
        if is_complete == Ok(true) {
            let (now, world) = (self.now(), &mut *self.world.lock());
            world.life.capacities.complete_resize(tier, capacity);
            if tier == Owned::Disk {
                world.durability.complete_resize(capacity, now);
            }
        }
    }

    fn check_hit(&self, manager: &Manager, asked: &[Vec<RecordId>], hit: usize, began: Millis) {
        self.log(format_args!("hits {hit} of {asked:?}"));
        // A tier may have been bypassed within this step.
        let status = (hit < asked.len()).then(|| oracle::status_of(manager));
        let world = &mut *self.world.lock();
        status.inspect(|status| oracle::check_status(world, status));
        oracle::check_hit(world, asked, hit, began);
    }

    fn check_miss(&self, manager: &Manager, record: RecordId, leased_since: Millis) {
        let status = oracle::status_of(manager);
        let world = &mut *self.world.lock();
        oracle::check_status(world, &status);
        let is_owed = oracle::is_owed_by_lease(world, record, leased_since);
        assert!(!is_owed, "the leased record {record} is a miss, and no fault has touched it");
    }

    /// For an operation with a fixed deadline.
    async fn within<T>(&self, limit: Millis, what: &str, work: impl Future<Output = T>) -> T {
        let began = self.now();
        let ended = timeout(Duration::from_millis(limit + TIMER_SLACK), work).await;
        let has_waited = self.now() >= began + self.setup.timeout;
        self.world.lock().tally.add(Count::Deadline, has_waited);
        ended.unwrap_or_else(|_| panic!("{what} of client {} took over {limit} ms", self.id))
    }

    /// For an operation that waits for any number of calls, each with its own deadline. It must end
    /// within a few timeouts once the backends fall silent.
    async fn while_backends_answer<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        let (limit, mut work) = (6 * self.setup.timeout + TIMER_SLACK, pin!(work));
        let mut quiet_since = self.now();
        loop {
            let left = Duration::from_millis(quiet_since + limit - self.now());
            if let Ok(result) = timeout(left, &mut work).await {
                return result;
            }
            quiet_since = self.world.lock().life.last_answer;
            let is_hung = self.now() >= quiet_since + limit;
            assert!(!is_hung, "the {what} of client {} outlasts its calls' deadlines", self.id);
        }
    }

    async fn turn(&self) {
        if self.takes_turns {
            let (turn, granted) = oneshot::channel();
            self.world.lock().life.turns.push((self.id, turn));
            granted.await.unwrap();
        }
    }

    /// Callers often make two calls with nothing between them.
    async fn maybe_turn(&self) {
        if self.world.lock().random.bool() {
            self.turn().await;
        }
    }

    fn now(&self) -> Millis {
        self.world.lock().now()
    }

    fn is_closing(&self) -> bool {
        self.world.lock().life.is_closing
    }

    fn log(&self, step: fmt::Arguments<'_>) {
        self.world.lock().log(format_args!("client {} {step}", self.id));
    }
}
