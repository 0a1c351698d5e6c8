//! Ranks on two hosts, each with a manager of its own.

use kvrack_connector::engine::{Boundary, Geometry, Group, Kind, NULL_BLOCK, Ranks};

use crate::{
    rig::{Host, text},
    simulator::{Simulator, records},
};

const TABLE: [u32; 4] = [1, 2, 3, 4];

/// Four tensor ranks, two on each host, with blocks of 4 tokens.
fn tensor_ranks(hosts: &[Host; 2], groups: &[Group]) -> Simulator {
    let geometry = Geometry::new(groups, Ranks::new(4, 1), None).unwrap();
    let geometry = geometry.on_hosts(&[0, 0, 7, 7]).unwrap();
    Simulator::on(&hosts[0], &[0, 0, 1, 1].map(|it| &hosts[it]), &geometry, |_, _| true)
}

fn full(replicas: usize) -> Group {
    let mut group = Group::new(Kind::Full, 4);
    group.replicas = replicas;
    group
}

/// Computes 17 tokens in the first group, and stores so many of them.
fn store(engine: &mut Simulator, tokens: usize, groups: usize, shard: impl Fn(usize) -> usize) {
    engine.arrive(17, 0);
    for rank in 0..4 {
        (0..).zip(TABLE).for_each(|(at, block)| engine.write(rank, block, (0, shard(rank), at)));
    }
    engine.scheduler.save("r", tokens, &vec![TABLE.to_vec(); groups]).unwrap();
    assert!(engine.run());
}

#[test]
fn each_host_keeps_one_copy_of_what_its_ranks_hold() {
    for (replicas, per_host) in [(1, 2), (2, 1), (4, 1)] {
        let (hosts, groups) = ([Host::new(), Host::new()], [full(replicas)]);
        store(&mut tensor_ranks(&hosts, &groups), 16, 1, |rank| rank / replicas);
        assert_eq!(hosts.each_ref().map(records), [4 * per_host; 2]);
        // Only hosts with the same bytes may have the same keys, since they can share a tier.
        let shared =
            hosts[0].mock.keys().into_iter().filter(|it| hosts[1].mock.keys().contains(it));
        assert_eq!(shared.count(), if replicas == 4 { 4 } else { 0 });

        let mut next = tensor_ranks(&hosts, &groups);
        assert_eq!(next.arrive(17, 0), 16);
        next.scheduler.allocated("r", 16, &[vec![9, 8, 7, 6]]).unwrap();
        assert!(next.run());
        for rank in 0..4 {
            next.assert_holds(rank, (0..4).map(|at| (9 - at as u32, (0, rank / replicas, at))));
        }
        next.run();
        assert_eq!(hosts.each_ref().map(Host::leases), [0, 0]);
        let status = |host: &Host| host.runtime.block_on(host.manager.status()).unwrap();
        assert_eq!(hosts.each_ref().map(|host| status(host).loaded_tokens), [16, 16]);
    }
}

#[test]
fn a_hit_is_the_shortest_of_the_hosts_and_the_rest_is_stored_again() {
    for short in 0..2 {
        let (mut hosts, groups) = ([Host::new(), Host::new()], [full(1)]);
        store(&mut tensor_ranks(&hosts, &groups), 16, 1, |rank| rank);
        hosts[short] = Host::new();
        let mut engine = tensor_ranks(&hosts, &groups);
        assert_eq!(engine.arrive(17, 0), 0);
        store(&mut engine, 8, 1, |rank| rank);
        assert_eq!(engine.arrive(17, 0), 8);
        engine.scheduler.allocated("r", 8, &[TABLE.to_vec()]).unwrap();
        engine.scheduler.save("r", 16, &[TABLE.to_vec()]).unwrap();
        assert!(engine.run());
        assert_eq!(engine.arrive(17, 0), 16);
    }
}

#[test]
fn with_a_state_a_hit_is_a_length_that_both_hosts_have() {
    let (hosts, groups) = ([Host::new(), Host::new()], [full(1), Group::new(Kind::Recurrent, 4)]);
    let mut engine = tensor_ranks(&hosts, &groups);
    // The other host of each of these engines is a third one.
    let elsewhere = Host::new();
    let geometry = Geometry::new(&groups, Ranks::new(4, 1), None).unwrap();
    let geometry = geometry.on_hosts(&[0, 0, 1, 1]).unwrap();
    for (pair, lengths) in [([&hosts[0], &elsewhere], [4, 12]), ([&elsewhere, &hosts[1]], [8, 16])]
    {
        let ranks = [0, 0, 1, 1].map(|it| pair[it]);
        let mut half = Simulator::on(pair[0], &ranks, &geometry, |_, _| true);
        store(&mut half, 16, 2, |rank| rank);
        let states = lengths.map(|tokens| Boundary { group: 1, block: 9, tokens });
        half.scheduler.save_states("r", &states).unwrap();
        assert!(half.run());
    }
    assert_eq!(engine.arrive(17, 0), 0);
    engine.scheduler.save_states("r", &[Boundary { group: 1, block: 9, tokens: 8 }]).unwrap();
    assert!(engine.run());
    assert_eq!(engine.arrive(17, 0), 8);
    engine.scheduler.allocated("r", 8, &[TABLE.to_vec(), vec![NULL_BLOCK, 20]]).unwrap();
    assert!(engine.run());
    engine.run();
    assert_eq!(hosts.each_ref().map(Host::leases), [0, 0]);
}

#[test]
fn a_pipeline_stage_moves_only_its_own_groups_and_the_schedulers_host_needs_no_rank() {
    let hosts = [Host::new(), Host::new(), Host::new()];
    let mut groups = [full(1), full(1), full(1)];
    (groups[0].absent_ranks, groups[2].absent_ranks) = (vec![1], vec![0]);
    let geometry = Geometry::new(&groups, Ranks::new(1, 2), None).unwrap();
    let geometry = geometry.on_hosts(&[1, 2]).unwrap();
    let has = |rank, group: usize| !groups[group].absent_ranks.contains(&rank);
    let engine = || Simulator::on(&hosts[0], &[&hosts[1], &hosts[2]], &geometry, has);
    let pages = |rank, first: u32| {
        let own = (0..3).filter(move |group| has(rank, *group));
        own.map(move |group| (first + group as u32, (group, rank, 0)))
    };
    let mut first = engine();
    first.arrive(5, 0);
    (0..2).for_each(|rank| pages(rank, 1).for_each(|(block, page)| first.write(rank, block, page)));
    first.scheduler.save("r", 4, &[vec![1], vec![2], vec![3]]).unwrap();
    assert!(first.run());
    assert_eq!(hosts.each_ref().map(records), [0, 2, 2]);

    let mut next = engine();
    assert_eq!(next.arrive(5, 0), 4);
    next.scheduler.allocated("r", 4, &[vec![11], vec![12], vec![13]]).unwrap();
    assert!(next.run());
    (0..2).for_each(|rank| next.assert_holds(rank, pages(rank, 11)));
}

#[test]
fn a_fork_that_only_the_other_host_can_see_is_the_shared_prefix() {
    let hosts = [Host::new(), Host::new()];
    let mut groups = [Group::new(Kind::Recurrent, 4), full(1)];
    (groups[0].absent_ranks, groups[1].absent_ranks) = (vec![1], vec![0]);
    let geometry = Geometry::new(&groups, Ranks::new(1, 2), None).unwrap();
    let geometry = geometry.on_hosts(&[0, 1]).unwrap();
    let mut engine = Simulator::on(&hosts[0], &hosts.each_ref(), &geometry, |rank, it| rank == it);
    engine.arrive(17, 0);
    engine.scheduler.save("r", 12, &vec![TABLE.to_vec(); 2]).unwrap();
    assert!(engine.run());
    assert_eq!((engine.arrive(17, 0), engine.scheduler.shared_prefix("r")), (0, 12));
}

#[test]
fn a_fork_whose_state_one_host_has_lost_is_the_shared_prefix() {
    let (mut hosts, groups) =
        ([Host::new(), Host::new()], [full(1), Group::new(Kind::Recurrent, 4)]);
    let mut engine = tensor_ranks(&hosts, &groups);
    store(&mut engine, 12, 2, |rank| rank);
    engine.scheduler.save_states("r", &[Boundary { group: 1, block: 9, tokens: 12 }]).unwrap();
    assert!(engine.run());
    drop(engine);
    hosts[1] = Host::new();
    let mut engine = tensor_ranks(&hosts, &groups);
    assert_eq!((engine.arrive(17, 0), engine.scheduler.shared_prefix("r")), (0, 12));
}

#[test]
fn a_long_queue_that_waits_for_the_other_host_leases_only_its_head() {
    let hosts = [Host::new(), Host::new()];
    let mut engine = tensor_ranks(&hosts, &[full(1)]);
    store(&mut engine, 16, 1, |rank| rank);
    let ids: Vec<_> = (0..200).map(|id| id.to_string()).collect();
    ids.iter().for_each(|id| engine.scheduler.arrive(id, Some(text(17))).unwrap());
    assert!(ids.iter().all(|id| engine.scheduler.matched(id, 0).is_none()));
    engine.run();
    assert_eq!(hosts[1].leases(), 32);
}

#[test]
fn a_request_that_ends_before_its_answer_leaves_no_lease_on_the_other_host() {
    let hosts = [Host::new(), Host::new()];
    let mut engine = tensor_ranks(&hosts, &[full(1)]);
    store(&mut engine, 16, 1, |rank| rank);
    engine.scheduler.arrive("gone", Some(text(17))).unwrap();
    engine.scheduler.finish("gone");
    engine.run();
    assert_eq!(hosts[1].leases(), 1);
    engine.run();
    assert_eq!(hosts[1].leases(), 0);
}

#[test]
fn a_host_that_is_lost_is_a_miss_and_fails_a_load_that_was_planned() {
    let hosts = [Host::new(), Host::new()];
    let mut engine = tensor_ranks(&hosts, &[full(1)]);
    store(&mut engine, 16, 1, |rank| rank);
    assert_eq!(engine.arrive(17, 0), 16);
    engine.scheduler.allocated("r", 16, &[TABLE.to_vec()]).unwrap();
    hosts[1].runtime.block_on(hosts[1].manager.close()).unwrap();
    assert!(!engine.run());
    assert_eq!(engine.arrive(17, 0), 0);
}

#[test]
fn each_rank_needs_a_host() {
    let geometry = Geometry::new(&[full(1)], Ranks::new(4, 1), None).unwrap();
    let refused = geometry.on_hosts(&[0, 1]).unwrap_err().to_string();
    assert!(refused.contains("2 hosts for 4 ranks"), "{refused}");
}
