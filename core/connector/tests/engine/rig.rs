//! An engine of two ranks and two layer groups, whose blocks cover 2 and 4 tokens.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use kvrack_connector::{
    Connector,
    engine::{
        Finished, Geometry, Group, Kind, LayerView, Plan, Prompt, Ranks, Scheduler, SharedMemory,
        Worker,
    },
};
use kvrack_manager::{Config, Manager, Namespace};
use kvrack_mock::Mock;
use serde_json::json;
use tokio::runtime::Runtime;

pub(crate) const CHUNK: usize = 8;
const SPANS: [usize; 2] = [2, 4];
const RANKS: usize = 2;
const LAYERS: usize = 3;
const BLOCKS: usize = 128;
const PAGE: usize = 16;

/// Bytes that jobs write while the test holds them too.
pub(crate) type Bytes = Arc<[AtomicU8]>;

/// A manager whose only tier is the mock.
pub(crate) struct Host {
    pub(crate) mock: Mock,
    pub(crate) manager: Manager,
    pub(crate) runtime: Runtime,
}

impl Host {
    pub(crate) fn new() -> Self {
        Self::on(Runtime::new().unwrap())
    }

    pub(crate) fn on(runtime: Runtime) -> Self {
        let mock = Mock::new("m");
        let config = json!({"pool": {"staging": "4MiB"}, "tiers": [{"type": "m", "capacity": "64MiB", "timeout": "30s"}]});
        let builder = Manager::builder(Config::from_value(config).unwrap()).backend(mock.clone());
        Self { manager: runtime.block_on(builder.open()).unwrap(), mock, runtime }
    }

    pub(crate) fn leases(&self) -> u64 {
        self.runtime.block_on(self.manager.status()).unwrap().leases
    }

    pub(crate) fn engine(&self) -> Engine<'_> {
        self.engine_with(0)
    }

    pub(crate) fn engine_with(&self, lookahead: usize) -> Engine<'_> {
        let geometry = geometry();
        let zeroes = || (0..LAYERS * BLOCKS * PAGE).map(|_| AtomicU8::new(0)).collect::<Bytes>();
        let memory: Vec<_> = (0..RANKS).map(|_| [zeroes(), zeroes()]).collect();
        let share = |(bytes, chunk_blocks): (&Bytes, usize)| {
            let layer = |layer| LayerView {
                address: bytes.as_ptr().expose_provenance() + layer * BLOCKS * PAGE,
                shape: [BLOCKS, 1, 1, PAGE],
                strides: [PAGE; 3],
            };
            let layers: Vec<_> = (0..LAYERS).map(layer).collect();
            // SAFETY: the clone keeps the bytes, and tests touch no block of a running job.
            unsafe { SharedMemory::new(&layers, None, BLOCKS, chunk_blocks, bytes.clone()) }
                .unwrap()
        };
        let workers = memory.iter().enumerate().map(|(rank, groups)| {
            let groups = groups.iter().zip(geometry.kept_blocks()).map(share).collect();
            self.worker(rank, groups)
        });
        let workers = workers.collect();
        let scheduler = self.scheduler(geometry.with_lookahead(lookahead));
        Engine { host: self, scheduler, workers, memory }
    }

    pub(crate) fn worker(&self, rank: usize, groups: Vec<SharedMemory>) -> Worker {
        let connector = Connector::new(self.manager.clone(), 1).unwrap();
        Worker::new(connector, self.runtime.handle().clone(), rank, groups)
    }

    pub(crate) fn scheduler(&self, geometry: Geometry) -> Scheduler {
        let (manager, runtime) = (self.manager.clone(), self.runtime.handle().clone());
        Scheduler::new(manager, runtime, Namespace::builder("model"), geometry).unwrap()
    }
}

pub(crate) struct Engine<'a> {
    host: &'a Host,
    pub(crate) scheduler: Scheduler,
    pub(crate) workers: Vec<Worker>,
    memory: Vec<[Bytes; 2]>,
}

impl Engine<'_> {
    /// Hands the plan to all ranks, as another process would get it.
    pub(crate) fn step(&mut self) {
        let plan = self.scheduler.take_plan().encode().unwrap();
        for worker in &mut self.workers {
            worker.begin(Plan::decode(&plan).unwrap());
            worker.computed();
        }
    }

    /// Waits for one rank's jobs, and reports them.
    pub(crate) fn hear(&mut self, rank: usize) -> Vec<Finished> {
        let finished = drain(&mut self.workers[rank]);
        finished.iter().for_each(|ended| drop(self.scheduler.reported(ended.report)));
        finished
    }

    /// A step and all of its reports. Says whether every job was complete.
    pub(crate) fn run(&mut self) -> bool {
        self.step();
        let finished: Vec<_> = (0..RANKS).flat_map(|rank| self.hear(rank)).collect();
        finished.iter().all(|ended| ended.report.complete)
    }

    /// Computes a prompt, and stores it down to the mock.
    pub(crate) fn store(&mut self, prompt: Prompt) {
        let tokens = prompt.tokens.len();
        self.scheduler.arrive("stored", Some(prompt)).unwrap();
        self.compute(0..tokens, &tables(1));
        self.scheduler.save("stored", tokens, &tables(1)).unwrap();
        assert!(self.run());
        self.scheduler.finish("stored");
        self.host.runtime.block_on(self.host.manager.flush()).unwrap();
    }

    /// How many tokens of a prompt would be loaded.
    pub(crate) fn hit(&mut self, prompt: Prompt) -> usize {
        self.scheduler.arrive("probe", Some(prompt)).unwrap();
        let tokens = matched(&mut self.scheduler, "probe", 0);
        self.scheduler.finish("probe");
        tokens
    }

    /// Admits request "r" with `computed` tokens of the engine's own, and says what it will load.
    pub(crate) fn admit(&mut self, prompt: Prompt, computed: usize) -> usize {
        self.scheduler.arrive("r", Some(prompt)).unwrap();
        let tokens = matched(&mut self.scheduler, "r", computed);
        self.scheduler.allocated("r", tokens, &tables(50)).unwrap();
        tokens
    }

    pub(crate) fn compute(&self, tokens: Range<usize>, tables: &[Vec<u32>]) {
        self.kv(tokens, tables).for_each(|(byte, value)| byte.store(value, Relaxed));
    }

    /// These tokens have their KV, and every other byte is 0.
    #[track_caller]
    pub(crate) fn assert_holds(&self, tokens: Range<usize>, tables: &[Vec<u32>]) {
        assert!(self.kv(tokens.clone(), tables).all(|(byte, value)| byte.load(Relaxed) == value));
        let all = self.memory.iter().flatten().flat_map(|bytes| bytes.iter());
        let written = all.filter(|byte| byte.load(Relaxed) != 0).count();
        assert_eq!(written, self.kv(tokens, tables).count());
    }

    /// Each byte of the tokens' blocks, with a value that depends on all that it stands for.
    fn kv(
        &self,
        tokens: Range<usize>,
        tables: &[Vec<u32>],
    ) -> impl Iterator<Item = (&AtomicU8, u8)> {
        let mut kv = Vec::new();
        for (rank, groups) in self.memory.iter().enumerate() {
            for (group, (bytes, span)) in groups.iter().zip(SPANS).enumerate() {
                let table = tables[group].iter().enumerate();
                for (index, &block) in table.take(tokens.end / span).skip(tokens.start / span) {
                    let mut rng = fastrand::Rng::with_seed((index * 4 + rank * 2 + group) as u64);
                    for layer in 0..LAYERS {
                        let page = (layer * BLOCKS + block as usize) * PAGE;
                        kv.extend(bytes[page..][..PAGE].iter().map(|byte| (byte, rng.u8(1..))));
                    }
                }
            }
        }
        kv.into_iter()
    }
}

/// One layer of `blocks` blocks of `page` bytes, of which each is a chunk.
pub(crate) fn one_layer(blocks: usize, page: usize) -> SharedMemory {
    let mut bytes = vec![0_u8; blocks * page];
    let address = bytes.as_mut_ptr().expose_provenance();
    let layer = LayerView { address, shape: [blocks, 1, 1, page], strides: [page; 3] };
    // SAFETY: the result owns the bytes, and only its jobs touch them.
    unsafe { SharedMemory::new(&[layer], None, blocks, 1, bytes) }.unwrap()
}

pub(crate) fn full(spans: &[usize]) -> Vec<Group> {
    spans.iter().map(|&span| Group::new(Kind::Full, span)).collect()
}

pub(crate) fn matched(scheduler: &mut Scheduler, id: &str, computed: usize) -> usize {
    std::iter::repeat_with(|| scheduler.matched(id, computed)).flatten().next().unwrap()
}

pub(crate) fn geometry() -> Geometry {
    Geometry::new(&full(&SPANS), Ranks::new(RANKS, 1), Some(CHUNK)).unwrap()
}

pub(crate) fn drain(worker: &mut Worker) -> Vec<Finished> {
    worker.settle(Duration::from_secs(600)).unwrap();
    worker.poll(Duration::ZERO)
}

/// Block tables for 48 tokens, which run backwards down to block `first`.
pub(crate) fn tables(first: u32) -> Vec<Vec<u32>> {
    vec![(first..first + 24).rev().collect(), (first + 24..first + 36).rev().collect()]
}

pub(crate) fn text(tokens: u32) -> Prompt {
    Prompt::new((0..tokens).collect())
}

pub(crate) fn with(mut prompt: Prompt, change: impl FnOnce(&mut Prompt)) -> Prompt {
    change(&mut prompt);
    prompt
}
