//! Random calls and faults on two models, against a plain list of what each holds.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
use kvrack_backend::{ErrorKind, Result};
use kvrack_memory::elastic::{Block, MappingLease, Model};

use crate::rig::*;

const BUDGET: usize = 2 * AWAKE + 3 * LAYERS;

struct Subject {
    model: Model,
    live: Vec<Block>,
    void: Vec<Block>,
    leases: Vec<(Block, MappingLease)>,
}

impl Subject {
    fn held(&self) -> impl Iterator<Item = Block> {
        self.live.iter().chain(self.leases.iter().map(|lease| &lease.0)).copied()
    }

    fn step<D: Device>(&mut self, rig: &Rig<D>, rng: &mut Rng) -> Result<()> {
        let kv = self.model.kv();
        match rng.u8(..16) {
            0..5 => {
                let blocks = kv.allocate(rng.usize(..=2 * PER_PAGE))?;
                assert!(self.held().all(|old| blocks.iter().all(|it| it.index() != old.index())));
                rig.mark(kv, &blocks);
                self.live.extend(blocks);
            }
            5..8 => {
                rng.shuffle(&mut self.live);
                let blocks = self.live.split_off(rng.usize(..=self.live.len()));
                kv.free(&blocks).unwrap();
                self.void = blocks;
            }
            8 => {
                let lease = |block: &Block| (*block, kv.lease(&[*block]).unwrap());
                self.leases.extend(rng.choice(&self.live).map(lease));
            }
            9 | 10 => drop(self.leases.pop()),
            11 => kv.trim()?,
            12 => {
                // The thread is at rest, so only a lease can make this wait.
                let outcome = self.model.sleep(Duration::ZERO);
                assert_eq!(self.model.is_awake(), !self.leases.is_empty());
                if self.leases.is_empty() {
                    self.void.append(&mut self.live);
                }
                outcome?;
            }
            _ => self.model.wake()?,
        }
        Ok(())
    }

    fn check<D: Device>(&self, rig: &Rig<D>) {
        let (kv, held) = (self.model.kv(), self.held().collect::<Vec<_>>());
        let indexes: BTreeSet<_> = held.iter().map(|block| block.index()).collect();
        let pages: BTreeSet<_> = indexes.iter().map(|index| index / PER_PAGE).collect();
        let [free, idle, allocated] = queues(kv);
        assert_eq!((kv.usage().blocks, allocated), (indexes.len(), pages.len()));
        assert!(free + idle + allocated == KV_PAGES && idle <= kv.options().max_idle);
        assert_eq!(self.model.is_awake(), idle + allocated > 0);
        assert!(self.void.iter().all(|block| kv.free(&[*block]).is_err()));
        assert!(rig.is_marked(kv, &held));
    }
}

pub(crate) fn random_calls_and_faults_keep_the_books_and_the_bytes<D: Device>() {
    for seed in 0..4 {
        let (rig, mut rng) = (Rig::<D>::new(BUDGET), Rng::with_seed(seed));
        let mut options = rig.options();
        (options.map_ahead, options.max_idle) = (seed as usize % 3, 2);
        let mut subjects = [(); 2].map(|()| Subject {
            model: Model::new(rig.mapper.clone(), &rig.budget, WEIGHTS * rig.page, &options)
                .unwrap(),
            live: Vec::new(),
            void: Vec::new(),
            leases: Vec::new(),
        });
        for _ in 0..250 {
            let (first, faults) = (rng.u64(..16), rig.mapper.faults());
            rig.mapper.fail(first..first + rng.u64(..3));
            if let Err(error) = subjects[rng.usize(..2)].step(&rig, &mut rng) {
                let is_expected = match error.kind() {
                    ErrorKind::Io => rig.mapper.faults() > faults,
                    kind => {
                        [ErrorKind::Full, ErrorKind::Closed, ErrorKind::Timeout].contains(&kind)
                    }
                };
                assert!(is_expected, "seed {seed}: {error}");
            }
            subjects.iter().for_each(|subject| subject.model.kv().settle().unwrap());
            subjects.iter().for_each(|subject| subject.check(&rig));
            let held: usize = subjects.iter().map(|subject| subject.model.mapped_pages()).sum();
            assert!(rig.used() == held && held <= BUDGET, "seed {seed}");
        }
        rig.mapper.fail(0..0);
        for Subject { model, leases, .. } in &mut subjects {
            leases.clear();
            model.kv().trim().unwrap();
            let [_, idle, allocated] = queues(model.kv());
            let weights = if model.is_awake() { WEIGHTS } else { 0 };
            assert_eq!(model.mapped_pages(), weights + (idle + allocated) * LAYERS, "seed {seed}");
        }
        drop(subjects);
        assert_eq!(rig.used(), 0);
    }
}
