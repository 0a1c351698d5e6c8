//! Clients that store, load and flush, and the record of what their flushes have acknowledged.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use kvrack::Manager;
use kvrack_lock::Mutex;
use kvrack_tests::prompts::{self, CHUNKS};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    Result, ensure, in_time,
    server::{CAPACITY, Rig},
};

const CLIENTS: usize = 4;
/// This many prompts in a row fill two thirds of [`CAPACITY`], so the latest are never evicted.
const KEPT: u32 = 50;

/// What has been stored in one store, over all its restarts.
#[derive(Default)]
pub(crate) struct History {
    next: AtomicU32,
    flushed: Mutex<BTreeSet<u32>>,
    compared: AtomicUsize,
    survivors: AtomicUsize,
}

impl History {
    /// The number of a prompt that has never been stored.
    pub(crate) fn fresh(&self) -> u32 {
        self.next.fetch_add(1, SeqCst)
    }

    /// The prompts that have been acknowledged since the last call.
    pub(crate) fn take_flushed(&self) -> BTreeSet<u32> {
        std::mem::take(&mut self.flushed.lock())
    }

    /// Loads all that the store may still have. Each byte must be right, and each of the `promised`
    /// prompts whole unless it is old enough to have been evicted.
    pub(crate) async fn audit(&self, client: &Manager, promised: &BTreeSet<u32>) -> Result {
        let end = self.next.load(SeqCst);
        for prompt in end.saturating_sub(3 * KEPT)..end {
            let loaded = in_time("a load", self.load(client, prompt)).await??;
            if promised.contains(&prompt) && end - prompt <= KEPT {
                let loss = format!("prompt {prompt} of {end} was flushed, and has {loaded} chunks");
                ensure(loaded == CHUNKS, loss)?;
                self.survivors.fetch_add(loaded, SeqCst);
            }
        }
        Ok(())
    }

    pub(crate) fn checked(&self) -> Checked {
        Checked { compared: self.compared.load(SeqCst), survivors: self.survivors.load(SeqCst) }
    }

    async fn load(&self, client: &Manager, prompt: u32) -> Result<usize> {
        let loaded = prompts::load(client, prompt).await?;
        self.compared.fetch_add(loaded, SeqCst);
        Ok(loaded)
    }
}

/// How much a verdict rests on, in chunks.
#[derive(Default)]
pub(crate) struct Checked {
    compared: usize,
    survivors: usize,
}

impl Checked {
    pub(crate) fn add(&mut self, other: Self) {
        self.compared += other.compared;
        self.survivors += other.survivors;
    }

    pub(crate) fn report(&self, backend: &str) -> Result {
        let Self { compared, survivors } = *self;
        println!("{backend}: {compared} loaded chunks compared, {survivors} flushed ones found");
        ensure(survivors > 0, "no flushed chunk was checked; give more rounds")
    }
}

/// The clients of one server. A call may fail, but neither hang nor give a wrong byte.
pub(crate) struct Traffic {
    is_over: Arc<AtomicBool>,
    clients: JoinSet<Result>,
}

impl Traffic {
    pub(crate) async fn start(rig: &Rig, history: &Arc<History>) -> Result<Self> {
        let (is_over, mut clients) = (Arc::<AtomicBool>::default(), JoinSet::new());
        for _ in 0..CLIENTS {
            let client = kvrack::connect(rig.socket()).await?;
            clients.spawn(work(client, history.clone(), is_over.clone()));
        }
        Ok(Self { is_over, clients })
    }

    /// Takes no new prompt, and waits for the calls that are under way.
    pub(crate) async fn stop(self) -> Result {
        self.is_over.store(true, SeqCst);
        in_time("the clients' calls", self.clients.join_all()).await?.into_iter().collect()
    }
}

async fn work(client: Manager, history: Arc<History>, is_over: Arc<AtomicBool>) -> Result {
    let mut unflushed = Vec::new();
    // Without a server, numbers would run on and push flushed prompts out of the audit.
    while !is_over.load(SeqCst) && client.status().await.is_ok() {
        let prompt = history.fresh();
        if prompts::store(&client, prompt).await == Ok(CHUNKS) {
            unflushed.push(prompt);
        }
        history.load(&client, prompt.saturating_sub(fastrand::u32(..2 * KEPT))).await?;
        match fastrand::u8(..24) {
            0..8 if client.flush().await.is_ok() => {
                history.flushed.lock().extend(unflushed.drain(..))
            }
            0..8 => unflushed.clear(),
            8 => {
                let capacity = CAPACITY + u64::from(fastrand::bool()) * (4 << 20);
                let _ = client.resize("files", capacity, Duration::ZERO).await;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Waits for a random time, of at most `millis`.
pub(crate) async fn pause(millis: u64) {
    sleep(Duration::from_micros(fastrand::u64(..millis * 1000))).await;
}
