//! Sliding windows and recurrent state, on one rank.

use kvrack_connector::engine::{Boundary, Geometry, Group, Kind, NULL_BLOCK, Ranks};

use crate::{
    rig::{Host, text, with},
    simulator::{Simulator, records},
};

/// Full attention and one other group, with blocks of 2 tokens and chunks of 8.
fn geometry(other: Kind) -> Geometry {
    let groups = [Group::new(Kind::Full, 2), Group::new(other, 2)];
    Geometry::new(&groups, Ranks::new(1, 1), Some(8)).unwrap()
}

/// Tables for 32 tokens. The second group has no blocks before `first`.
fn tables(first: u32) -> Vec<Vec<u32>> {
    let other = (0..16).map(|at| if at < first { NULL_BLOCK } else { 101 + at });
    vec![(1..17).collect(), other.collect()]
}

/// An engine that has computed 33 tokens. A block is labelled with its position.
fn computed(host: &Host, geometry: &Geometry) -> Simulator {
    let mut engine = Simulator::new(host, geometry, 1);
    engine.arrive(33, 0);
    for (group, table) in tables(0).into_iter().enumerate() {
        (0..).zip(table).for_each(|(at, block)| engine.write(0, block, (group, 0, at)));
    }
    engine
}

#[test]
fn a_hit_loads_just_the_blocks_within_the_window() {
    for window in 2..=34 {
        let (host, geometry) = (Host::new(), geometry(Kind::Window(window)));
        let mut first = computed(&host, &geometry);
        for end in (8..=32_usize).step_by(8) {
            // By the step for a chunk's last token, the engine has freed all that it can.
            let freed = end.saturating_sub(window) / 2;
            first.scheduler.save("r", end, &tables(freed as u32)).unwrap();
            assert!(first.run());
        }
        for (tokens, own, hit) in [(33, 0, 32_usize), (32, 0, 24), (33, 26, 32), (9, 2, 8)] {
            let mut engine = Simulator::new(&host, &geometry, 1);
            let start = (hit + 1).saturating_sub(window) / 2;
            assert_eq!(engine.arrive(tokens, own), hit - own);
            engine.scheduler.allocated("r", hit - own, &tables(start as u32)).unwrap();
            assert!(engine.run());
            let full = (own / 2..hit / 2).map(|at| (1 + at as u32, (0, 0, at)));
            let within = (start.max(own / 2)..hit / 2).map(|at| (101 + at as u32, (1, 0, at)));
            engine.assert_holds(0, full.chain(within));
        }
    }
}

#[test]
fn with_local_attention_a_hit_loads_the_blocks_since_the_last_multiple() {
    let groups = [Group::new(Kind::Full, 2), Group::new(Kind::ChunkedLocal(12), 2)];
    let (host, geometry) = (Host::new(), Geometry::new(&groups, Ranks::new(1, 1), None).unwrap());
    let mut first = computed(&host, &geometry);
    for end in 1..=32_usize {
        // The engine may free the last block before a multiple before that is saved.
        first.scheduler.save("r", end, &tables(end as u32 / 12 * 6)).unwrap();
        assert!(first.run());
    }
    for hit in (2..=32_usize).step_by(2) {
        let (mut engine, start) = (Simulator::new(&host, &geometry, 1), hit / 12 * 6);
        assert_eq!(engine.arrive(hit as u32 + 1, 0), hit);
        engine.scheduler.allocated("r", hit, &tables(start as u32)).unwrap();
        assert!(engine.run());
        let full = (0..hit / 2).map(|at| (1 + at as u32, (0, 0, at)));
        engine
            .assert_holds(0, full.chain((start..hit / 2).map(|at| (101 + at as u32, (1, 0, at)))));
    }
}

#[test]
fn a_gap_in_local_attention_costs_only_the_lengths_up_to_the_next_multiple() {
    let groups = [Group::new(Kind::Full, 2), Group::new(Kind::ChunkedLocal(12), 2)];
    let (host, geometry) = (Host::new(), Geometry::new(&groups, Ranks::new(1, 1), None).unwrap());
    let (mut engine, mut holed) = (computed(&host, &geometry), tables(0));
    holed[1][8] = NULL_BLOCK;
    engine.scheduler.save("r", 32, &holed).unwrap();
    assert!(engine.run());
    assert_eq!([15, 17, 19, 24, 25, 33].map(|it| engine.arrive(it, 0)), [14, 16, 16, 16, 24, 32]);
}

#[test]
fn a_group_that_no_rank_has_is_not_stored_but_keeps_hits_to_its_blocks() {
    let mut ring = Group::new(Kind::Full, 8);
    ring.absent_ranks = vec![0];
    let geometry =
        Geometry::new(&[Group::new(Kind::Full, 2), ring.clone()], Ranks::new(1, 1), None);
    let (host, geometry) = (Host::new(), geometry.unwrap());
    let (mut engine, tables) = (computed(&host, &geometry), [tables(0).remove(0), vec![200]]);
    engine.scheduler.save("r", 33, &tables).unwrap();
    assert!(engine.run());
    assert_eq!(records(&host), 4);
    let mut next = Simulator::new(&host, &geometry, 1);
    assert_eq!(next.arrive(31, 0), 24);
    next.scheduler.allocated("r", 24, &tables).unwrap();
    assert!(next.run());
    next.assert_holds(0, (0..12).map(|at| (1 + at as u32, (0, 0, at))));
    assert!(Geometry::new(&[ring], Ranks::new(1, 1), None).is_err());
}

#[test]
fn a_fork_at_which_no_window_is_stored_is_named_as_the_shared_prefix() {
    let (host, geometry) = (Host::new(), geometry(Kind::Window(9)));
    let mut engine = computed(&host, &geometry);
    engine.scheduler.save("r", 33, &tables(12)).unwrap();
    assert!(engine.run());
    let mut ask = |tokens| (engine.arrive(tokens, 0), engine.scheduler.shared_prefix("r"));
    assert_eq!([33, 20, 41].map(&mut ask), [(32, 32), (0, 16), (32, 32)]);
}

#[test]
fn a_null_block_is_never_stored_held_or_loaded() {
    let (host, geometry) = (Host::new(), geometry(Kind::Window(9)));
    let (mut engine, mut holed) = (computed(&host, &geometry), tables(1));
    holed[1][9] = NULL_BLOCK;
    engine.scheduler.save("r", 33, &holed).unwrap();
    assert!(!engine.scheduler.take_pins().hold.contains(&NULL_BLOCK));
    assert!(engine.run());
    assert_eq!(records(&host), 4 + 2);
    assert_eq!([9, 17, 25, 32, 33].map(|tokens| engine.arrive(tokens, 0)), [0, 16, 16, 16, 32]);

    let refused = engine.scheduler.allocated("r", 32, &tables(13)).unwrap_err().to_string();
    assert!(refused.contains("blocks 12..16 of group 1, but one of them is the null"), "{refused}");
    assert!(engine.scheduler.take_plan().is_empty());
}

#[test]
fn a_state_is_stored_only_from_a_boundary_that_ends_a_chunk() {
    let (host, geometry) = (Host::new(), geometry(Kind::Recurrent));
    let mut engine = computed(&host, &geometry);
    engine.scheduler.save("r", 33, &tables(0)).unwrap();
    assert_eq!(engine.scheduler.take_pins().hold, tables(0)[0]);
    assert!(engine.run());
    assert_eq!((records(&host), engine.arrive(33, 0)), (4, 0));

    engine.write(0, 200, (1, 0, 1600));
    let offered = [(200, 16), (201, 26), (NULL_BLOCK, 24), (202, 0), (203, 40)];
    let offered = offered.map(|(block, tokens)| Boundary { group: 1, block, tokens });
    engine.scheduler.save_states("r", &offered).unwrap();
    assert!(engine.run());
    // The engine has the block back, and a later state in it is no longer that of the boundary.
    engine.write(0, 200, (1, 0, 1700));
    engine.scheduler.save_states("r", &offered).unwrap();
    assert!(engine.run());
    assert_eq!(records(&host), 5);

    let mut next = Simulator::new(&host, &geometry, 1);
    assert_eq!([16, 17, 33].map(|tokens| next.arrive(tokens, 0)), [0, 16, 16]);
    next.scheduler.allocated("r", 16, &tables(7)).unwrap();
    assert!(next.run());
    let full = (0..8).map(|at| (1 + at as u32, (0, 0, at)));
    next.assert_holds(0, full.chain([(108, (1, 0, 1600))]));

    let attention = Boundary { group: 0, block: 1, tokens: 8 };
    let refused = next.scheduler.save_states("r", &[attention]).unwrap_err();
    assert!(refused.to_string().contains("group 0 is not recurrent"));
}

#[test]
fn a_states_block_is_held_until_its_copy_ends_even_after_its_request() {
    let host = Host::new();
    let mut engine = computed(&host, &geometry(Kind::Recurrent));
    let offered = [Boundary { group: 1, block: 200, tokens: 16 }];
    engine.scheduler.arrive("private", Some(with(text(33), |p| p.store = false))).unwrap();
    engine.scheduler.save_states("private", &offered).unwrap();
    assert!(!engine.scheduler.holds_blocks());

    engine.scheduler.save_states("r", &offered).unwrap();
    engine.scheduler.finish("r");
    let pins = engine.scheduler.take_pins();
    assert_eq!((pins.hold, pins.release), (vec![200], vec![]));
    assert!(engine.run());
    assert_eq!(engine.scheduler.take_pins().release, [200]);
}

#[test]
fn a_damaged_chunk_of_any_group_fails_the_load_and_leaves_no_lease() {
    for damaged in 0..3 {
        let (host, geometry) = (Host::new(), geometry(Kind::Recurrent));
        let mut engine = computed(&host, &geometry);
        engine.scheduler.save("r", 16, &tables(0)).unwrap();
        engine.scheduler.save_states("r", &[Boundary { group: 1, block: 9, tokens: 16 }]).unwrap();
        assert!(engine.run());
        assert_eq!(records(&host), 3);
        assert!(host.mock.damage(host.mock.keys()[damaged]));
        assert_eq!(engine.arrive(33, 0), 16);
        engine.scheduler.allocated("r", 16, &tables(7)).unwrap();
        assert!(!engine.run());
        assert_eq!((host.leases(), engine.scheduler.matched("r", 0)), (0, Some(0)));
    }
}
