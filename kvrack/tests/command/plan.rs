//! `kvrack plan`.

use std::{collections::HashMap, fs};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox, request};

fn plan(trace: impl AsRef<[u8]>, args: &str) -> Run {
    let sandbox = Sandbox::new();
    sandbox.write("trace", trace);
    sandbox.run(&format!("plan trace {args}"))
}

/// One field of one policy's results, by capacity.
fn column(report: &Value, policy: &str, field: &str) -> Vec<u64> {
    let results = report["results"].as_array().unwrap().iter();
    results.filter(|it| it["policy"] == policy).map(|it| it[field].as_u64().unwrap()).collect()
}

#[test]
fn lru_keeps_the_head_of_the_latest_prompts_and_optimal_what_comes_back() {
    let trace = [request([1, 2, 3]), request([4, 2]), request([]), request([1, 2, 3])].concat();
    let args = "--policy lru,optimal,lru --capacity-chunks 5,1,2,3,4,4294967295,1";
    let report = plan(&trace, &format!("{args} --json")).ok().json();
    assert_eq!(column(&report, "lru", "capacity_chunks"), [1, 2, 3, 4, 5, u32::MAX.into()]);
    assert_eq!(column(&report, "lru", "hit_chunks"), [0, 0, 1, 2, 3, 3]);
    assert_eq!(column(&report, "optimal", "hit_chunks"), [1, 2, 3, 3, 3, 3]);
    assert_eq!(report["results"][3]["hit_ratio"], 0.25);
    assert_eq!(report["distinct_chunks"], 5);
    let table = plan(&trace, args).ok().stdout;
    assert!(table.contains("lru  optimal\n") && table.contains("4  25.00%   37.50%\n"), "{table}");
}

/// The most hits over every choice of what to keep after each request. A set is a mask of chunks.
fn brute_force(prompts: &[Vec<u64>], capacity: u32) -> u64 {
    let (mut bits, mut best) = (HashMap::new(), HashMap::from([(0u32, 0)]));
    for prompt in prompts {
        let bit = |depth| {
            let next = 1 << bits.len();
            *bits.entry(&prompt[..=depth]).or_insert(next)
        };
        let chunks: Vec<u32> = (0..prompt.len()).map(bit).collect();
        for (held, hits) in std::mem::take(&mut best) {
            let hits = hits + chunks.iter().take_while(|chunk| held & **chunk != 0).count() as u64;
            let all = held | chunks.iter().sum::<u32>();
            let subsets = std::iter::successors(Some(all), |set| Some(set.checked_sub(1)? & all));
            for kept in subsets.filter(|set| set.count_ones() <= capacity) {
                best.entry(kept).and_modify(|most| *most = hits.max(*most)).or_insert(hits);
            }
        }
    }
    best.into_values().max().unwrap()
}

#[test]
fn optimal_is_the_best_of_all_choices_and_no_policy_beats_it() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let prompt = |_| (0..rng.u8(1..=3)).map(|_| rng.u64(..2)).collect();
        let prompts: Vec<Vec<u64>> = (0..14).map(prompt).collect();
        let trace: String = prompts.iter().cloned().map(request).collect();
        let args = "--policy optimal,learned,lru,fifo,lfu,mru --capacity-chunks 1,2,3,4 --json";
        let report = plan(trace, args).ok().json();
        let best = [1, 2, 3, 4].map(|capacity| brute_force(&prompts, capacity));
        assert_eq!(column(&report, "optimal", "hit_chunks"), best, "seed {seed}");
        for (cell, best) in report["results"].as_array().unwrap().iter().zip(best.iter().cycle()) {
            assert!(cell["hit_chunks"].as_u64().unwrap() <= *best, "seed {seed}: {cell}");
        }
    }
}

#[test]
fn a_replay_through_a_cpu_tier_has_the_hits_that_were_planned() {
    let sandbox = Sandbox::new();
    let args = "plan --requests 400 --policy lru,learned --capacity-chunks 128 --json";
    let planned = sandbox.run(args).ok().json();
    assert_ne!(column(&planned, "lru", "hit_chunks"), column(&planned, "learned", "hit_chunks"));
    for cell in planned["results"].as_array().unwrap() {
        let tier = json!({"type": "cpu", "capacity": "8MiB", "eviction": cell["policy"]});
        sandbox.write("kv.yaml", json!({"tiers": [tier]}).to_string());
        let replayed = sandbox.run("replay --requests 400 -c kv.yaml --json").ok().json();
        assert_eq!(replayed["hit_chunks"], cell["hit_chunks"], "{cell}");
    }
}

#[test]
fn with_no_capacity_it_takes_shares_of_the_distinct_chunks_from_standard_input_too() {
    let sandbox = Sandbox::new();
    sandbox.write("trace", request(0..300).repeat(2));
    let input = fs::File::open(sandbox.path("trace")).unwrap();
    let report = Run::of(sandbox.command("plan - --json").stdin(input)).ok().json();
    for policy in ["learned", "lru", "optimal"] {
        assert_eq!(column(&report, policy, "capacity_chunks"), [3, 6, 15, 30, 60, 150]);
    }
    let report = plan(request([1]), "--json").ok().json();
    assert_eq!(column(&report, "lru", "capacity_chunks"), [1]);
}

#[test]
fn each_mistake_is_named_and_gives_no_result() {
    let good = request([1]);
    for (trace, args, message) in [
        (&*good, "--policy lru,arc", "learned, lru"),
        (&good, "--capacity-chunks 4,0", "from 1 to"),
        (&good, "--capacity-chunks -1", "from 1 to"),
        (&good, "--capacity-chunks 4294967296", "from 1 to"),
        (&good, "--capacity 1GiB", "give --model"),
        (&good, "--model absent", "cannot be read"),
        (&good, "--model kv.yaml", "not JSON"),
        (&good, "--plot absent/plot.svg", "folder does not exist"),
        (&good, "--plot ./trace", "it is an input"),
        ("\n", "", "no request to plan for"),
        (&request([]), "", "512 tokens or more"),
        (&(good.clone() + "\r\n{"), "", "trace: line 3: "),
        ("BZh", "", "bzip2 -dc TRACE | kvrack plan -"),
    ] {
        assert_eq!(plan(trace, args).ends(2, &[message]).stdout, "");
    }
}

#[test]
fn the_plot_is_well_formed_whatever_the_trace_is_called() {
    let sandbox = Sandbox::new();
    for (trace, args) in [(request([1]), ""), (request(0..300).repeat(2), "--policy lru,optimal")] {
        sandbox.write("<a&b>\x01", trace);
        sandbox.run(&format!("plan <a&b>\x01 --plot plot.svg {args}")).ok();
        let svg = fs::read_to_string(sandbox.path("plot.svg")).unwrap();
        let mut open = Vec::new();
        for piece in svg.split('<').skip(1) {
            let (tag, text) = piece.split_once('>').unwrap();
            assert!(tag.matches('"').count() % 2 == 0 && !text.contains('>'), "{piece}");
            match tag.strip_prefix('/') {
                Some(name) => assert_eq!(open.pop(), Some(name)),
                None if tag.ends_with('/') => {}
                None => open.extend(tag.split(' ').next()),
            }
        }
        assert!(open.is_empty() && svg.starts_with("<svg xmlns="), "{svg}");
        assert!(svg.contains(r"&lt;a&amp;b&gt;\u{1}<") && svg.contains(">optimal</text>"), "{svg}");
        assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
    }
}
