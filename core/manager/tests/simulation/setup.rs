//! What a seed chooses for one life of the manager: its config, its workload and its end.

use std::{path::Path, time::Duration};

use fastrand::Rng;
use kvrack_backend::Footprint;
use kvrack_manager::Config;
use serde_json::{Value, json};

use crate::{catalog::CATALOG, world::Millis};

pub(crate) const DISK_FOOTPRINT: Footprint =
    Footprint { block: 512, per_block: 0, per_record: 64, fixed: 1024 };
const KIB: u64 = 1024;

pub(crate) fn one_of<T: Copy>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())]
}

/// From one chunk to all of them.
pub(crate) fn ram_capacity(random: &mut Rng) -> u64 {
    one_of(random, &[8, 32, 64, 160, 1024]) * KIB
}

/// From one chunk to all of them, if it `may_evict`.
pub(crate) fn disk_capacity(random: &mut Rng, may_evict: bool) -> u64 {
    one_of(random, if may_evict { &[6, 12, 32, 64, 256] } else { &[256, 512] }) * KIB
}

/// Whether a disk of this capacity holds every record and a probe, and so never needs to evict.
pub(crate) fn holds_everything(capacity: u64) -> bool {
    let records: u64 = CATALOG.records.iter().map(|entry| DISK_FOOTPRINT.of(entry.len)).sum();
    DISK_FOOTPRINT.fixed + records + 8 * KIB <= capacity
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Close,
    Kill,
    PowerLoss,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedSetup {
    write: &'static str,
    pub(crate) read_only: bool,
    pub(crate) expiry: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) ram: Option<u64>,
    pub(crate) ram_ttl: Option<Millis>,
    pub(crate) disk: u64,
    /// Whether the disk may be small, have a `ttl` or fill up, any of which ends what it owes.
    pub(crate) disk_may_evict: bool,
    pub(crate) disk_ttl: Option<Millis>,
    pub(crate) disk_write: &'static str,
    pub(crate) disk_lends: bool,
    /// Whether the disk may answer `Full` below its capacity.
    pub(crate) disk_fills_up: bool,
    pub(crate) shared: Option<SharedSetup>,
    eviction: &'static str,
    staging: u64,
    pub(crate) max_batch: usize,
    /// Of every tier.
    pub(crate) timeout: Millis,
    pub(crate) lookup_timeout: Millis,
    pub(crate) max_clients: usize,
    /// Lives without clears let flushed chunks build up.
    pub(crate) has_clears: bool,
    /// How much the scheduler favours backend calls. Queues build up if it is low.
    pub(crate) backend_speed: u32,
    pub(crate) steps: usize,
    pub(crate) ending: Ending,
}

impl Setup {
    pub(crate) fn draw(random: &mut Rng, may_evict: bool) -> Self {
        let ram = (random.u8(..5) < 3).then(|| ram_capacity(random));
        let writes = ["always", "always", "always", "always", "on_evict", "on_reuse"];
        let shared = (random.u8(..5) < 2).then(|| SharedSetup {
            write: one_of(random, &["always", "always", "on_reuse"]),
            read_only: random.u8(..8) == 0,
            expiry: random.bool().then_some(Duration::from_secs(20)),
        });
        Self {
            ram,
            ram_ttl: (random.u8(..8) == 0).then_some(5_000),
            disk: disk_capacity(random, may_evict),
            disk_may_evict: may_evict,
            disk_ttl: (may_evict && random.u8(..5) == 0).then_some(15_000),
            disk_write: ram.map_or("always", |_| one_of(random, &writes)),
            disk_lends: random.u8(..3) == 0,
            disk_fills_up: may_evict && random.u8(..3) == 0,
            shared,
            // The training of `learned` takes several times as long as all the rest.
            eviction: match random.u8(..10) {
                0 => "learned",
                _ => one_of(random, &["lru", "lru", "fifo", "lfu", "mru"]),
            },
            staging: one_of(random, &[16, 64, 512]) * KIB,
            max_batch: one_of(random, &[1, 3, 64]),
            timeout: one_of(random, &[500, 2_000, 10_000]),
            lookup_timeout: one_of(random, &[50, 400]),
            max_clients: one_of(random, &[2, 4, 8]),
            has_clears: random.bool(),
            backend_speed: one_of(random, &[15, 60, 200]),
            steps: one_of(random, &[10, 300, 1_000, 1_000, 2_000]),
            ending: one_of(random, &[Ending::Close, Ending::Kill, Ending::PowerLoss]),
        }
    }

    pub(crate) fn config(&self, state_dir: &Path) -> Config {
        let size = |bytes: u64| format!("{bytes} B");
        let time = |millis: Millis| format!("{millis}ms");
        let timeout = time(self.timeout);
        let ram = self.ram.map(|capacity| {
            json!({"type": "cpu", "capacity": size(capacity), "eviction": self.eviction,
                   "ttl": self.ram_ttl.map(time), "timeout": timeout})
        });
        let disk = json!({"type": "disk", "capacity": size(self.disk), "eviction": self.eviction,
                          "ttl": self.disk_ttl.map(time), "write": self.disk_write,
                          "timeout": timeout});
        let shared = self.shared.map(|SharedSetup { write, read_only, .. }| {
            json!({"type": "shared", "write": (!read_only).then_some(write), "read_only": read_only,
                   "timeout": timeout, "lookup_timeout": time(self.lookup_timeout)})
        });
        let tiers: Vec<Value> = [ram, Some(disk), shared].into_iter().flatten().collect();
        let pool = json!({"staging": size(self.staging), "hugepages": false, "numa": "off"});
        Config::from_value(json!({"state_dir": state_dir, "pool": pool, "tiers": tiers})).unwrap()
    }
}
