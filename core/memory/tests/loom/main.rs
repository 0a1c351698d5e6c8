//! The races of the virtual memory primitives, in every order that two preemptions can give.
//!
//! It compiles their own sources beside a `sync` that is loom's, so it needs no special build.
#![allow(clippy::unwrap_used, dead_code, unreachable_pub)]

#[path = "../../src/elastic/allocator.rs"]
mod allocator;
#[path = "../../src/elastic/books.rs"]
mod books;
#[path = "../../src/elastic/budget.rs"]
mod budget;
#[path = "../../src/elastic/faulty.rs"]
mod faulty;
#[path = "../../src/elastic/lease.rs"]
mod lease;
#[path = "../../src/elastic/mapper.rs"]
mod mapper;
#[path = "../../src/elastic/model.rs"]
mod model;
#[path = "../../src/elastic/options.rs"]
mod options;
#[path = "../../src/elastic/pager.rs"]
mod pager;
#[path = "../../src/elastic/region.rs"]
mod region;
mod sync;
#[path = "../../src/elastic/wake.rs"]
mod wake;

use std::{sync::Arc, time::Duration};

use kvrack_backend::{ErrorKind, Location, Result};
use loom::thread;

use self::{
    budget::PageBudget, faulty::FaultyMapper, mapper::Mapper, model::Model, options::KvOptions,
};

const PAGE: usize = PageBudget::DEFAULT_PAGE_SIZE;
/// A page of weights, and a KV page of one layer.
const AWAKE: usize = 2;

/// Addresses with nothing behind them. The `FaultyMapper` around it keeps the count.
struct Nowhere;

impl Mapper for Nowhere {
    fn location(&self) -> Location {
        Location::Host
    }

    fn granularity(&self) -> usize {
        PAGE
    }

    fn reserve(&self, _: usize) -> Result<usize> {
        Ok(0)
    }

    fn release(&self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn available(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn map(&self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn unmap(&self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }
}

fn new_model(budget: &PageBudget, map_ahead: usize) -> (Arc<Model>, Arc<FaultyMapper>) {
    let mapper = Arc::new(FaultyMapper::new(Arc::new(Nowhere)));
    let options = KvOptions { map_ahead, ..KvOptions::new(1, 3, PAGE) };
    // Its thread gets to its first wait in one order only, which leaves the time for the race.
    loom::stop_exploring();
    let model = Model::new(mapper.clone(), budget, PAGE, &options).unwrap();
    thread::yield_now();
    loom::explore();
    (Arc::new(model), mapper)
}

fn explore(race: impl Fn() + Send + Sync + 'static) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(2);
    explorer.check(race);
}

/// Dropping the models in every order would take most of the time.
fn finish() {
    loom::skip_branch();
}

#[test]
fn allocation_racing_sleep_gets_mapped_blocks_or_none_and_nothing_stays() {
    explore(|| {
        let budget = PageBudget::new(8);
        let (model, mapper) = new_model(&budget, 1);
        model.wake().unwrap();
        let (engine, device) = (model.clone(), mapper.clone());
        let engine = thread::spawn(move || {
            let blocks = engine.kv().allocate(2)?;
            let _lease = engine.kv().lease(&blocks).inspect(|_| assert!(device.mapped() > AWAKE));
            Ok::<_, kvrack_backend::Error>(blocks)
        });
        model.sleep(Duration::MAX).unwrap();
        assert_eq!((budget.usage().used, mapper.mapped()), (0, 0));
        match engine.join().unwrap() {
            Ok(blocks) => assert!(!blocks.iter().any(|block| model.kv().holds(*block))),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Closed),
        }
        model.kv().settle().unwrap();
        assert_eq!((budget.usage().used, mapper.mapped(), model.kv().usage().blocks), (0, 0, 0));
        finish();
    });
}

#[test]
fn of_two_models_racing_to_wake_in_a_budget_for_one_exactly_one_does() {
    explore(|| {
        let budget = PageBudget::new(2 * AWAKE - 1);
        let ((first, ours), (second, theirs)) = (new_model(&budget, 0), new_model(&budget, 0));
        let rival = second.clone();
        let rival = thread::spawn(move || rival.wake().is_ok());
        let woke = [first.wake().is_ok(), rival.join().unwrap()];
        assert_ne!(woke[0], woke[1]);
        assert_eq!([first.is_awake(), second.is_awake()], woke);
        assert_eq!([ours.mapped(), theirs.mapped()], woke.map(|woke| usize::from(woke) * AWAKE));
        assert_eq!(budget.usage().used, AWAKE);
        finish();
    });
}

#[test]
fn mapping_ahead_never_keeps_another_model_from_waking() {
    explore(|| {
        let budget = PageBudget::new(2 * AWAKE);
        let ((first, _), (second, _)) = (new_model(&budget, 2), new_model(&budget, 0));
        first.wake().unwrap();
        // This fits `min_pages`, and sets the thread to work again after a trim.
        let engine = first.clone();
        let engine = thread::spawn(move || engine.kv().allocate(1));
        second.wake().unwrap();
        engine.join().unwrap().unwrap();
        finish();
    });
}
