//! Listeners, policies and counters see what really happened.

use std::{
    collections::BTreeSet,
    sync::mpsc::{Receiver, Sender, channel},
    time::Duration,
};

use kvrack_backend::{Candidate, Change, ChunkId, Event, EvictionPolicy, Listener, Reason};
use kvrack_manager::{ManualClock, Scope};
use kvrack_mock::{Fault, Op};
use serde_json::json;

use crate::rig::*;

/// Passes on each event, or how many were lost. It waits to start until `held` is dropped.
struct Relay {
    out: Sender<Result<Event, u64>>,
    held: Receiver<()>,
}

impl Listener for Relay {
    fn on_event(&mut self, event: &Event) {
        let _ = self.held.recv();
        self.out.send(Ok(event.clone())).unwrap();
    }

    fn on_lost(&mut self, count: u64) {
        self.out.send(Err(count)).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn replaying_the_events_rebuilds_the_index_and_the_counters_match_the_tests_own() {
    let (rig, (out, events)) = (Rig::new(), channel());
    rig.cold(&[slow(MIB)], &chain(0, 5), PAGE).await.close().await.unwrap();
    let builder = rig.builder(&[cpu(8 * PAGE), slow(30 * PAGE)]);
    let manager = builder.listener(Relay { out, held: channel().1 }).open().await.unwrap();
    rig.slow.fail_key(Op::Put, chain(3, 2).keys()[1], Fault::Error);
    rig.slow.fail_key(Op::Get, chain(4, 2).keys()[1], Fault::Damage);
    let (mut random, mut asked, mut found, mut loaded) = (fastrand::Rng::with_seed(3), 0, 0, 0);
    for round in 0..300 {
        let prompt = chain(random.u32(..10), random.usize(1..7));
        let lease = manager.lookup(&prompt).await;
        (asked, found) = (asked + prompt.len() as u64, found + lease.chunks() as u64);
        loaded += load(&lease, &prompt, PAGE).await as u64;
        drop(lease);
        put(&manager, &prompt, PAGE).await;
        pass(1).await;
        if round == 150 {
            manager.clear(Scope::All).await.unwrap();
        }
    }
    let _ = manager.close().await;

    let (mut held, mut reasons, mut heard_hits) = (BTreeSet::new(), Vec::new(), 0);
    for Event { change, tier, key, .. } in events.iter().map(Result::unwrap) {
        match change {
            Change::Stored => assert!(held.insert((tier, key))),
            Change::Removed(reason) => {
                assert!(held.remove(&(tier, key)));
                reasons.push(reason);
            }
            _ => heard_hits += 1,
        }
    }
    let held_in = |name: &'static str| {
        held.iter().filter(move |(tier, _)| **tier == *name).map(|(_, key)| *key)
    };
    assert_eq!(held_in("slow").collect::<Vec<_>>(), records(&rig.slow));
    assert_eq!(held_in("cpu").count() as u64, tier(&manager, "cpu").chunks);
    for reason in [Reason::Evicted, Reason::Cleared, Reason::Damaged, Reason::WriteFailed] {
        assert!(reasons.contains(&reason), "{reason:?}");
    }
    let status = status(&manager);
    assert!(0 < loaded && loaded < found && found < asked);
    assert_eq!((status.looked_up_chunks, status.hit_chunks, heard_hits), (asked, found, loaded));
    assert_eq!(status.tiers.iter().map(|tier| tier.hit_chunks).sum::<u64>(), loaded);
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_is_stuck_slows_no_one_and_is_told_what_it_lost() {
    let ((out, events), (hold, held), prompt) = (channel(), channel(), chain(1, 1000));
    let builder = Rig::new().builder(&[cpu(4 * MIB)]).listener(Relay { out, held });
    let manager = builder.open().await.unwrap();
    put(&manager, &prompt, 1).await;
    for _ in 0..69 {
        assert_eq!(get(&manager, &prompt, 1).await, 1000);
    }
    let lost = status(&manager).lost_events;
    assert!(lost > 0);
    drop(hold);
    manager.close().await.unwrap();
    let (heard, told): (Vec<_>, Vec<_>) = events.iter().partition(Result::is_ok);
    assert_eq!((heard.len() as u64, told), (70_000 - lost, vec![Err(lost)]));
}

/// Tells the time of each insert, and names a victim that does not exist.
struct Unhelpful(Sender<Duration>);

impl EvictionPolicy for Unhelpful {
    fn insert(&mut self, _: &Candidate, now: Duration) {
        self.0.send(now).unwrap();
    }

    fn touch(&mut self, _: &[ChunkId], _: Duration) {}

    fn victim(&mut self, _: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        Some(ChunkId(999))
    }

    fn remove(&mut self, _: ChunkId, _: Reason, _: Duration) {}
}

#[tokio::test(start_paused = true)]
async fn a_policy_of_ones_own_sees_the_injected_clock_and_cannot_overfill_its_tier() {
    let (clock, (out, times)) = (ManualClock::default(), channel());
    let builder = Rig::new().builder(&[with(cpu(2 * PAGE), "eviction", json!("own"))]);
    let builder = builder.policy("own", move || Box::new(Unhelpful(out.clone())));
    let manager = builder.clock(clock.clone()).open().await.unwrap();
    for (prompt, seconds) in [(1, 5), (2, 3), (3, 9)] {
        clock.set(Duration::from_secs(seconds));
        put(&manager, &chain(prompt, 1), PAGE).await;
    }
    assert_eq!(times.try_iter().map(|time| time.as_secs()).collect::<Vec<_>>(), [5, 5, 9]);
    assert_eq!(tier(&manager, "cpu").chunks, 2);
}

/// Panics when it is asked for a victim.
struct Panicky;

impl EvictionPolicy for Panicky {
    fn insert(&mut self, _: &Candidate, _: Duration) {}

    fn touch(&mut self, _: &[ChunkId], _: Duration) {}

    fn victim(&mut self, _: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        panic!("on purpose")
    }

    fn remove(&mut self, _: ChunkId, _: Reason, _: Duration) {}
}

#[tokio::test(start_paused = true)]
async fn after_a_panic_under_the_lock_nothing_is_served_and_every_error_says_why() {
    let rig = Rig::new();
    let builder = rig.builder(&[with(cpu(2 * PAGE), "eviction", json!("own")), slow(MIB)]);
    let manager = builder.policy("own", || Box::new(Panicky)).open().await.unwrap();
    let prompt = chain(1, 2);
    put(&manager, &prompt, PAGE).await;
    let (lease, other) = (manager.lookup(&prompt.prefix(1)).await, manager.clone());
    assert!(tokio::spawn(async move { put(&other, &chain(2, 1), PAGE).await }).await.is_err());

    assert_eq!((load(&lease, &prompt, PAGE).await, hits(&manager, &prompt).await), (0, 0));
    let errors = [
        manager.status().await.unwrap_err(),
        manager.store(&prompt, 0..2, PAGE, kvrack_manager::Wait::Never).unwrap_err(),
        manager.flush().await.unwrap_err(),
        manager.close().await.unwrap_err(),
    ];
    assert!(errors.iter().all(|it| it.to_string().contains("after a panic")), "{errors:?}");
}
