//! Decode context parallelism and replicated pages, on simulated ranks.

use kvrack_connector::engine::{Boundary, Geometry, Group, Kind, NULL_BLOCK, Ranks};

use crate::{
    rig::Host,
    simulator::{Simulator, records},
};

const GLM_CHUNK: usize = 9216;

fn mla(block_tokens: usize) -> Group {
    let mut group = Group::new(Kind::Full, block_tokens);
    group.replicas = 4;
    group
}

/// Three recurrent groups and one of attention, on four tensor ranks.
fn glm(context: usize, interleave: usize, chunk_tokens: Option<usize>) -> Result<Geometry, String> {
    let state = Group::new(Kind::Recurrent, 2304);
    let ranks = Ranks::new(4, 1).with_decode_context(context, interleave);
    let geometry =
        Geometry::new(&[state.clone(), state.clone(), state, mla(2304)], ranks, chunk_tokens);
    geometry.map_err(|error| error.to_string())
}

/// Computes and stores a prompt, for which the engine offers only the state after `chunks` chunks.
fn store_glm(host: &Host, tokens: u32, chunks: usize) {
    let mut engine = Simulator::new(host, &glm(4, 1, None).unwrap(), 4);
    assert_eq!(engine.arrive(tokens, 0), 0);
    let boundary =
        |group| Boundary { group, block: 108 + group as u32, tokens: chunks * GLM_CHUNK };
    for rank in 0..4 {
        (0..chunks).for_each(|at| engine.write(rank, 1 + at as u32, (3, rank, at)));
        (0..3).for_each(|group| engine.write(rank, boundary(group).block, (group, rank, chunks)));
    }
    // Their tables point at blocks with no state in them.
    let mut tables = vec![vec![200; 4 * chunks]; 3];
    tables.push((1..=chunks as u32).collect());
    engine.scheduler.save("r", tokens as usize, &tables).unwrap();
    engine.scheduler.save_states("r", &[0, 1, 2].map(boundary)).unwrap();
    assert!(engine.run());
}

#[test]
fn only_attention_spans_the_context_ranks_and_a_chunk_keeps_one_state() {
    let geometry = glm(4, 1, None).unwrap();
    assert_eq!(geometry.spans(), [2304, 2304, 2304, 9216]);
    assert_eq!(geometry.chunk_tokens(), GLM_CHUNK);
    assert_eq!(geometry.kept_blocks(), [1, 1, 1, 1]);
    assert_eq!(glm(4, 1, Some(2 * GLM_CHUNK)).unwrap().kept_blocks(), [1, 1, 1, 2]);
}

#[test]
fn a_long_prompt_comes_back_on_four_ranks_and_the_padding_is_untouched() {
    let host = Host::new();
    store_glm(&host, 131_041, 14);
    assert_eq!(records(&host), 4 * (14 + 3));

    let mut engine = Simulator::new(&host, &glm(4, 1, None).unwrap(), 4);
    assert_eq!(engine.arrive(131_041, 0), 129_024);
    let state = |block| [vec![NULL_BLOCK; 4 * 14 - 1], vec![block]].concat();
    let tables = [state(70), state(71), state(72), (20..34).collect()];
    engine.scheduler.allocated("r", 129_024, &tables).unwrap();
    assert!(engine.run());
    for rank in 0..4 {
        let states = (0..3).map(|group| (70 + group as u32, (group, rank, 14)));
        engine.assert_holds(rank, states.chain((0..14).map(|at| (20 + at as u32, (3, rank, at)))));
    }
    assert_eq!(host.leases(), 0);
}

#[test]
fn a_length_whose_boundary_was_not_offered_is_not_served() {
    let host = Host::new();
    store_glm(&host, 18_433, 2);
    assert_eq!(records(&host), 4 * (2 + 3));
    let mut engine = Simulator::new(&host, &glm(4, 1, None).unwrap(), 4);
    let hits = [9217, 18_432, 18_433, 30_000].map(|tokens| engine.arrive(tokens, 0));
    assert_eq!(hits, [0, 0, 18_432, 18_432]);
}

#[test]
fn another_context_size_or_interleave_misses() {
    let host = Host::new();
    store_glm(&host, 18_433, 2);
    let hit = |(context, interleave)| {
        let geometry = glm(context, interleave, Some(GLM_CHUNK)).unwrap();
        Simulator::new(&host, &geometry, 4).arrive(18_433, 0)
    };
    assert_eq!([(4, 1), (4, 64), (2, 1), (1, 1)].map(hit), [18_432, 0, 0, 0]);
}

#[test]
fn replicated_pages_are_stored_once_for_each_stage_and_context_rank() {
    for context in [1, 2] {
        let (host, ranks) = (Host::new(), Ranks::new(4, 2).with_decode_context(context, 1));
        let geometry = Geometry::new(&[mla(4 / context)], ranks, Some(4)).unwrap();
        let label = |rank| (0, rank / 4 * context + rank % context, 0);
        let mut first = Simulator::new(&host, &geometry, 8);
        first.arrive(5, 0);
        // The other ranks have nothing, so a page that came from them would show.
        (0..8).filter(|rank| rank % 4 < context).for_each(|rank| first.write(rank, 1, label(rank)));
        first.scheduler.save("r", 5, &[vec![1]]).unwrap();
        assert!(first.run());
        assert_eq!(records(&host), 2 * context);

        let mut next = Simulator::new(&host, &geometry, 8);
        assert_eq!(next.arrive(5, 0), 4);
        next.scheduler.allocated("r", 4, &[vec![7]]).unwrap();
        assert!(next.run());
        (0..8).for_each(|rank| next.assert_holds(rank, [(7, label(rank))]));
    }
}

#[test]
fn ranks_that_share_a_kv_head_store_it_once_and_each_loads_its_own_head() {
    for (replicas, context, parts) in [
        (2, 1, [0, 0, 1, 1, 2, 2, 3, 3]),
        (4, 1, [0, 0, 0, 0, 1, 1, 1, 1]),
        (4, 2, [0, 1, 0, 1, 2, 3, 2, 3]),
        (2, 4, [0, 1, 2, 3, 4, 5, 6, 7]),
    ] {
        let (host, ranks) = (Host::new(), Ranks::new(8, 1).with_decode_context(context, 1));
        let mut group = Group::new(Kind::Full, 4 / context);
        group.replicas = replicas;
        let geometry = Geometry::new(&[group], ranks, Some(4)).unwrap();
        let mut first = Simulator::new(&host, &geometry, 8);
        first.arrive(5, 0);
        (0..8).for_each(|rank| first.write(rank, 1, (0, parts[rank], 0)));
        first.scheduler.save("r", 5, &[vec![1]]).unwrap();
        assert!(first.run());
        assert_eq!(records(&host), parts[7] + 1);

        let mut next = Simulator::new(&host, &geometry, 8);
        assert_eq!(next.arrive(5, 0), 4);
        next.scheduler.allocated("r", 4, &[vec![7]]).unwrap();
        assert!(next.run());
        (0..8).for_each(|rank| next.assert_holds(rank, [(7, (0, parts[rank], 0))]));
    }
}

#[test]
fn a_geometry_that_cannot_be_exact_is_refused_with_a_value_that_works() {
    for (refused, advice) in [
        (glm(4, 1, Some(2304)), "[2304, 2304, 2304, 9216] tokens; give a multiple of 9216"),
        (glm(4, 512, None), "attention block of 2304; give a divisor, such as 256"),
        (glm(4, 0, None), "an interleave of 0 tokens"),
        (glm(3, 1, None), "do not divide the 4 tensor ranks; give a divisor, such as 1"),
        (glm(0, 1, None), "0 decode context ranks"),
    ] {
        let refused = refused.unwrap_err();
        assert!(refused.contains(advice), "{refused}");
    }
    assert!(Geometry::new(&[mla(4)], Ranks::new(0, 1), None).is_err());
    let uneven = Geometry::new(&[mla(4)], Ranks::new(6, 1), None).unwrap_err().to_string();
    assert!(uneven.contains("4 replicas do not divide the 6 tensor ranks"), "{uneven}");
    assert!(Geometry::new(&[Group::new(Kind::Window(1), 4)], Ranks::new(1, 1), None).is_err());
}
