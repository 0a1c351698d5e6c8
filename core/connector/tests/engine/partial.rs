//! A load that loses a chunk after its first.

use kvrack_connector::engine::{Finished, Geometry, Group, Kind, Ranks, Scheduler, Worker};

use crate::rig::{Host, drain, matched, one_layer, text};

const TABLE: [u32; 4] = [9, 7, 5, 3];

/// Two ranks, whose chunks are one block of 8 tokens.
struct Engine {
    scheduler: Scheduler,
    workers: [Worker; 2],
    tables: Vec<Vec<u32>>,
}

impl Engine {
    /// It has stored four chunks, of which rank 1's part of the third is damaged.
    fn damaged(host: &Host, kinds: &[Kind]) -> Self {
        let groups: Vec<_> = kinds.iter().map(|kind| Group::new(*kind, 8)).collect();
        let scheduler = host.scheduler(Geometry::new(&groups, Ranks::new(2, 1), Some(8)).unwrap());
        let memory = || kinds.iter().map(|_| one_layer(16, 64)).collect();
        let workers = [0, 1].map(|rank| host.worker(rank, memory()));
        let mut engine = Self { scheduler, workers, tables: vec![TABLE.to_vec(); kinds.len()] };
        engine.scheduler.arrive("first", Some(text(33))).unwrap();
        engine.scheduler.save("first", 16, &engine.tables).unwrap();
        engine.step(host);

        engine.scheduler.save("first", 24, &engine.tables).unwrap();
        let [_, third] = engine.step(host).map(|(_, written)| written);
        engine.scheduler.save("first", 32, &engine.tables).unwrap();
        engine.step(host);
        assert!(host.mock.damage(third[0]));
        engine
    }

    /// Runs one job on each rank in turn, and also gives the keys that the rank has written.
    fn step(&mut self, host: &Host) -> [(Finished, Vec<kvrack_backend::Key>); 2] {
        let plan = self.scheduler.take_plan();
        self.workers.each_mut().map(|worker| {
            let before = host.mock.keys();
            worker.begin(plan.clone());
            worker.computed();
            let finished = drain(worker).remove(0);
            host.runtime.block_on(host.manager.flush()).unwrap();
            (finished, host.mock.keys().into_iter().filter(|key| !before.contains(key)).collect())
        })
    }

    /// Loads all but the first `computed` tokens. It gives each rank's invalid blocks, and the
    /// tokens that the tiers are said to have supplied.
    fn load(&mut self, host: &Host, id: &str, computed: usize) -> ([Vec<u32>; 2], usize) {
        self.scheduler.arrive(id, Some(text(33))).unwrap();
        assert_eq!(matched(&mut self.scheduler, id, computed), 32 - computed);
        self.scheduler.allocated(id, 32 - computed, &self.tables).unwrap();
        let ended = self.step(host).map(|(finished, _)| finished);
        let supplies = ended.iter().flat_map(|finished| self.scheduler.reported(finished.report));
        let supplied = supplies.map(|supply| supply.tokens).sum();
        (ended.map(|finished| finished.invalid_blocks), supplied)
    }
}

fn loaded_tokens(host: &Host) -> u64 {
    host.runtime.block_on(host.manager.status()).unwrap().loaded_tokens
}

#[test]
fn the_prefix_that_every_rank_has_loaded_is_kept_and_the_rest_is_stored_again() {
    let host = Host::new();
    let mut engine = Engine::damaged(&host, &[Kind::Full]);
    assert_eq!(engine.load(&host, "r", 8), ([vec![], vec![5, 3]], 8));
    assert_eq!(loaded_tokens(&host), 8);

    engine.scheduler.save("r", 32, &engine.tables).unwrap();
    engine.step(&host);
    assert_eq!(engine.load(&host, "next", 0), ([vec![], vec![]], 32));
}

#[test]
fn with_a_window_or_several_groups_no_prefix_is_kept() {
    for kinds in [&[Kind::Window(25)][..], &[Kind::Full, Kind::Full]] {
        let host = Host::new();
        assert_eq!(Engine::damaged(&host, kinds).load(&host, "r", 0), ([vec![], vec![]], 0));
        assert_eq!(loaded_tokens(&host), 0);
    }
}
