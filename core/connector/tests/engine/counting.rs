//! Which tokens count as loaded, and which tier they are put down to.

use crate::rig::{Host, drain, matched, tables, text};

fn loaded_tokens(host: &Host) -> u64 {
    host.runtime.block_on(host.manager.status()).unwrap().loaded_tokens
}

#[test]
fn a_load_counts_once_for_all_ranks_and_only_the_tokens_that_the_engine_lacked() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(text(30));
    assert_eq!(engine.hit(text(30)), 24);
    assert_eq!(loaded_tokens(&host), 0);

    engine.scheduler.arrive("r", Some(text(30))).unwrap();
    assert_eq!(matched(&mut engine.scheduler, "r", 4), 20);
    let promised = engine.scheduler.allocated("r", 20, &tables(50)).unwrap();
    engine.step();
    engine.hear(0);
    assert_eq!(loaded_tokens(&host), 0);

    let supplied = engine.scheduler.reported(drain(&mut engine.workers[1])[0].report);
    for supplies in [promised, supplied] {
        let tiers: Vec<_> = supplies.iter().map(|it| (it.tier.as_str(), it.tokens)).collect();
        assert_eq!(tiers, [("m", 20)]);
    }
    assert_eq!(loaded_tokens(&host), 20);
}

#[test]
fn a_load_that_fails_on_one_rank_counts_nothing() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(text(30));
    assert_eq!(engine.admit(text(30), 0), 24);
    engine.workers[1].set_suspended(true);
    assert!(!engine.run());
    assert_eq!((loaded_tokens(&host), host.leases()), (0, 0));
}
