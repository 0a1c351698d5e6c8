//! The policy alone, behind as little of a tier as it needs.

use std::collections::HashMap;

use super::*;
use crate::ordered::{Order, Ordered};

struct Tier {
    policy: Box<dyn EvictionPolicy>,
    held: HashMap<Key, ChunkId>,
    keys: Vec<Key>,
    capacity: usize,
}

impl Tier {
    fn new(policy: impl EvictionPolicy, capacity: usize) -> Self {
        Self { policy: Box::new(policy), held: HashMap::new(), keys: Vec::new(), capacity }
    }

    /// Serves a request, and gives its hits.
    fn serve(&mut self, keys: &[Key], now: Duration) -> usize {
        let hits: Vec<_> = keys.iter().map_while(|key| self.held.get(key).copied()).collect();
        assert!(keys[hits.len()..].iter().all(|key| !self.held.contains_key(key)), "a gap");
        self.policy.look_up(keys, now);
        self.policy.touch(&hits, now);
        let mut parent = hits.last().map_or(Parent::None, |id| Parent::Held(*id));
        for key in &keys[hits.len()..] {
            let id = ChunkId(self.keys.len() as u32);
            self.keys.push(*key);
            self.held.insert(*key, id);
            self.policy.insert(&Candidate::new(id, *key, parent, 1), now);
            if self.held.len() > self.capacity && self.evict(now) == id {
                break;
            }
            parent = Parent::Held(id);
        }
        hits.len()
    }

    fn evict(&mut self, now: Duration) -> ChunkId {
        let victim = self.policy.victim(&|_| true, now).unwrap();
        self.policy.remove(victim, Reason::Evicted, now);
        self.held.remove(&self.keys[victim.0 as usize]).unwrap()
    }
}

fn prompt(seed: u64, len: usize) -> Vec<Key> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| Key::new(std::array::from_fn(|_| random.u8(..)))).collect()
}

/// Prompts of 3 and of 12 chunks take turns. Those of length `returning` come again, once.
fn phase(tier: &mut Tier, requests: std::ops::Range<u64>, returning: usize, pace: u64) -> usize {
    let mut hits = 0;
    for request in requests {
        let (now, len) = (Duration::from_secs(request * pace), |seed| [3, 12][seed as usize % 2]);
        tier.serve(&prompt(request, len(request)), now);
        if let Some(earlier) = request.checked_sub(60).filter(|it| len(*it) == returning) {
            hits += tier.serve(&prompt(earlier, returning), now) / returning;
        }
    }
    hits
}

#[test]
fn it_learns_which_prompts_return_and_changes_its_mind_whether_or_not_the_clock_runs() {
    for pace in [1, 0] {
        let (mut learned, mut lru) =
            (Tier::new(Learned::default(), 400), Tier::new(Ordered::new(Order::Lru), 400));
        for (start, returning) in [(0, 3), (1500, 12)] {
            let [ours, theirs] = [&mut learned, &mut lru].map(|tier| {
                phase(tier, start..start + 1100, returning, pace);
                phase(tier, start + 1100..start + 1500, returning, pace)
            });
            assert!(
                ours >= 150 && theirs == 0,
                "{ours} and {theirs} of 200, {returning} chunks, pace {pace}"
            );
        }
    }
}

#[test]
fn until_its_tier_has_turned_over_it_takes_even_prompts_that_never_return() {
    let mut tier = Tier::new(Learned::default(), 3000);
    phase(&mut tier, 0..600, 3, 1);
    let keys = prompt(1 << 40, 12);
    let hits = [(); 2].map(|()| tier.serve(&keys, Duration::from_secs(600)));
    assert_eq!((hits, tier.held.len()), ([0, 12], 3000));
}

#[test]
fn until_it_has_seen_reuse_it_is_lru() {
    let mut tiers = [Tier::new(Learned::default(), 40), Tier::new(Ordered::new(Order::Lru), 40)];
    let mut random = fastrand::Rng::with_seed(1);
    for second in 0..25 {
        let keys = prompt(random.u64(..12), random.usize(1..12));
        let [ours, theirs] =
            tiers.each_mut().map(|it| it.serve(&keys, Duration::from_secs(second)));
        assert_eq!(ours, theirs);
    }
}

#[test]
fn chunks_that_are_demoted_end_first_still_leave_end_first() {
    let (mut policy, keys, now) = (Learned::default(), prompt(1, 50), Duration::ZERO);
    policy.look_up(&keys, now);
    // In two turns.
    for at in (0..20_u32).rev().chain((20..50).rev()) {
        let kind = if at == 20 { Parent::Held } else { Parent::Above };
        let parent = at.checked_sub(1).map_or(Parent::None, |it| kind(ChunkId(it)));
        policy.insert(&Candidate::new(ChunkId(at), keys[at as usize], parent, 1), now);
    }
    for at in (0..50).rev() {
        assert_eq!(policy.victim(&|_| true, now), Some(ChunkId(at)));
        policy.remove(ChunkId(at), Reason::Evicted, now);
    }
}

#[test]
fn of_a_window_the_early_chunks_go_first_whatever_their_ids() {
    let (mut policy, keys, now) = (Learned::default(), prompt(1, 20), Duration::ZERO);
    policy.look_up(&keys, now);
    let ids = (0..20).map(|at| ChunkId(at * 7 % 20));
    for (id, key) in ids.clone().zip(keys) {
        policy.insert(&Candidate::new(id, key, Parent::None, 1), now);
    }
    for id in ids {
        assert_eq!(policy.victim(&|_| true, now), Some(id));
        policy.remove(id, Reason::Evicted, now);
    }
}

#[test]
fn a_store_soon_after_its_lookup_is_no_reuse_however_busy_the_tier() {
    let (mut policy, keys) = (Learned::default(), prompt(0, 3));
    policy.look_up(&keys, Duration::ZERO);
    policy.now += 1_000_000;
    for (seconds, requests) in [(59, 1), (200, 2)] {
        policy.store(&keys, Duration::from_secs(seconds));
        assert_eq!(policy.requests, requests);
    }
}

#[test]
fn the_chunks_that_a_request_generates_are_no_reuse_and_its_next_turn_is_one() {
    let (mut policy, keys) = (Learned::default(), prompt(0, 8));
    policy.look_up(&keys[..3], Duration::ZERO);
    for (end, seconds) in [(4, 10), (5, 100), (6, 1000)] {
        policy.store(&keys[..end], Duration::from_secs(seconds));
    }
    assert_eq!((policy.requests, policy.history.reuses), (1, 0));
    policy.look_up(&keys, Duration::from_secs(1100));
    let latest = policy.history.number_of(fingerprint_of(&keys[7])).unwrap();
    assert_eq!((policy.history.reuses, policy.history.visit(latest).unwrap().turn.number), (2, 1));
}

#[test]
fn whatever_leaves_in_whatever_order_it_names_an_evictable_chunk_if_there_is_one() {
    let (mut policy, mut random) = (Learned::default(), fastrand::Rng::with_seed(2));
    let (mut held, keys) = ([false; 200], prompt(1, 200));
    for _ in 0..20_000 {
        let (at, other) = (random.usize(..200), random.usize(..200));
        let (id, now) = (ChunkId(at as u32), Duration::from_millis(random.u64(..1 << 40)));
        let parent = match (held[other], random.u8(..3)) {
            (true, 1..) => Parent::Held(ChunkId(other as u32)),
            (false, 1..) => Parent::Above(ChunkId(other as u32)),
            _ => Parent::Absent,
        };
        match (mem::replace(&mut held[at], false), random.u8(..20)) {
            (true, _) => policy.remove(id, Reason::Cleared, now),
            (false, 0) => policy.store(&keys[at.min(other)..at.max(other)], now),
            (false, choice) => {
                let add = if choice == 1 { Learned::restore } else { Learned::insert };
                add(&mut policy, &Candidate::new(id, keys[at], parent, 1), now);
                held[at] = true;
            }
        }
        let is_evictable = |id: ChunkId| id.0 as usize % 50 == other % 50;
        let victim = policy.victim(&is_evictable, now);
        let candidates: Vec<_> =
            (0..200).map(ChunkId).filter(|id| held[id.0 as usize] && is_evictable(*id)).collect();
        assert!(victim.map_or(candidates.is_empty(), |it| candidates.contains(&it)));
    }
    (0..200)
        .filter(|at| held[*at])
        .for_each(|at| policy.remove(ChunkId(at as u32), Reason::Cleared, Duration::ZERO));
    assert_eq!((policy.forest.len(), policy.forest.leaves.len()), (0, 0));
}

#[test]
fn it_learns_that_the_length_of_a_reply_tells_which_prompts_return() {
    let hits_if = |is_told: bool| {
        let (mut tier, mut hits) = (Tier::new(Learned::default(), 200), 0);
        let returns = |request: u64| fastrand::Rng::with_seed(request).u8(..4) == 0;
        for request in 0..3000 {
            let (keys, now) = (prompt(request, 4), Duration::from_secs(request));
            tier.serve(&keys, now);
            if is_told {
                let reply = if returns(request) { 1000 } else { 10 };
                tier.policy.complete(&Completion::new(keys[3], 2048, reply), now);
            }
            if let Some(earlier) = request.checked_sub(120).filter(|it| returns(*it)) {
                hits += tier.serve(&prompt(earlier, 4), now) * usize::from(request >= 2000);
            }
        }
        hits
    };
    let (told, untold) = (hits_if(true), hits_if(false));
    assert!(told > 800 && told > 2 * untold, "{told} and {untold} of about 1000");
}

#[test]
fn where_nothing_but_age_predicts_a_reuse_it_hits_as_much_as_lru() {
    for (seed, capacity) in [(1, 300), (2, 1000), (3, 3000)] {
        let mut tiers = [
            Tier::new(Learned::default(), capacity),
            Tier::new(Ordered::new(Order::Lru), capacity),
        ];
        let (mut random, mut seen) = (fastrand::Rng::with_seed(seed), vec![0]);
        let (mut hits, mut chunks) = ([0, 0], 0);
        for second in 1..3000 {
            let back = (random.f64() * 7.0).exp() as usize;
            let earlier = seen.len().checked_sub(back).filter(|_| random.bool());
            let number = earlier.map_or(second, |at| seen.remove(at));
            seen.push(number);
            let keys = prompt(number, 2 + number as usize % 13);
            chunks += keys.len();
            for (hits, tier) in hits.iter_mut().zip(&mut tiers) {
                *hits += tier.serve(&keys, Duration::from_secs(second));
            }
        }
        assert!(hits[0] + chunks / 1000 >= hits[1], "{hits:?} of {chunks} in {capacity}");
    }
}

#[test]
fn only_a_whole_and_finite_model_is_loaded() {
    let mut tier = Tier::new(Learned::default(), 400);
    assert_eq!(tier.policy.save(), None);
    phase(&mut tier, 0..200, 3, 1);
    let saved = tier.policy.save().unwrap();
    let reloaded = |bytes: &[u8]| {
        let mut policy = Learned::default();
        policy.load(bytes);
        policy.save()
    };
    assert_eq!(reloaded(&saved).as_ref(), Some(&saved));
    let (cut, longer) = (&saved[..saved.len() - 4], [&saved[..], &[0; 4]].concat());
    for bad in [cut, &longer, &[cut, &f32::NAN.to_le_bytes()].concat(), &saved[1..], &[]] {
        assert_eq!(reloaded(bad), None);
    }
}
