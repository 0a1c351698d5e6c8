//! Clears among hosts that share a store. Each has its own `state_dir`.

use kvrack_manager::{Manager, Scope};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::json;

use crate::{
    clearing::{chain_of_tenant, cleared, tenant},
    rig::*,
    shared::{fleet, put_all, store},
};

/// With and without the backend's help with headers, and with encryption.
fn fleets() -> [Rig; 3] {
    let giving = || Rig { slow: fleet().slow.giving_headers(), ..Rig::new() };
    [fleet(), giving(), Rig { keys: "k", ..giving() }]
}

async fn host(fleet: &Rig) -> (Manager, Rig) {
    let rig = fleet.with_new_state();
    (rig.open(&[cpu(MIB), store()]).await, rig)
}

#[tokio::test(start_paused = true)]
async fn a_local_clear_hides_the_stores_records_from_this_host_alone_until_they_are_stored_again() {
    for fleet in fleets() {
        let (a, b) = (chain_of_tenant("a", 3), chain_of_tenant("b", 5));
        let ((first, rig), (second, _state)) = (host(&fleet).await, host(&fleet).await);
        put_all(&first, &a).await;
        put_all(&first, &b).await;
        assert_eq!(cleared(&first, tenant("a"), false).await, 3);
        first.close().await.unwrap();

        let first = rig.open(&[cpu(MIB), store()]).await;
        pass(10).await;
        assert_eq!((hits(&first, &a).await, get(&first, &b, PAGE).await), (0, 5));
        assert_eq!(get(&second, &a, PAGE).await, 3);
        pass(100).await;
        assert_eq!((get(&second, &a, PAGE).await, hits(&first, &a).await), (3, 0));

        put_all(&first, &a).await;
        first.close().await.unwrap();
        assert_eq!(get(&rig.open(&[store()]).await, &a, PAGE).await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_clear_reaches_every_host_in_seconds_and_none_uploads_its_copy_again() {
    for fleet in fleets() {
        let (a, b) = (chain_of_tenant("a", 3), chain_of_tenant("b", 5));
        let ((first, _one), (second, _two)) = (host(&fleet).await, host(&fleet).await);
        put_all(&second, &a).await;
        put_all(&second, &b).await;
        pass(100).await;
        assert_eq!(cleared(&first, tenant("a"), true).await, 3);
        // It has not heard yet, so this hit uploads the chunks.
        assert_eq!(get(&second, &a, PAGE).await, 3);
        second.flush().await.unwrap();
        assert_eq!(hits(&host(&fleet).await.0, &a).await, 0);

        pass(5).await;
        assert_eq!((hits(&second, &a).await, tier(&second, "cpu").chunks), (0, 5));
        assert_eq!(fleet.slow.keys().len(), 5 + 1, "the other tenant's, and the marks");
        put_all(&second, &a).await;
        assert_eq!((get(&first, &a, PAGE).await, get(&first, &b, PAGE).await), (3, 5));
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_cannot_reach_the_store_serves_its_own_tiers_and_then_catches_up() {
    let (fleet, disk, a) = (fleet(), Mock::new("disk").persistent(), chain_of_tenant("a", 3));
    let (rig, tiers) =
        (fleet.with_new_state(), [json!({"type": "disk", "capacity": "1MiB"}), store()]);
    let open = async || rig.builder(&tiers).backend(disk.clone()).open().await.unwrap();
    let away = open().await;
    put_all(&away, &a).await;
    away.close().await.unwrap();
    host(&fleet).await.0.clear_shared(Scope::All).await.unwrap();

    fleet.slow.fail(Op::Contains, Fault::Error);
    let away = open().await;
    pass(100).await;
    assert_eq!(get(&away, &a, PAGE).await, 3);
    fleet.slow.heal();
    pass(3).await;
    assert_eq!((hits(&away, &a).await, records(&disk)), (0, vec![]));
    pass(100).await;
    assert_eq!((records(&fleet.slow), disk.count(Op::Wipe) > 0), (vec![], true));
}

#[tokio::test(start_paused = true)]
async fn marks_that_the_store_has_lost_are_published_again_also_after_a_restart() {
    for fleet in fleets() {
        let (manager, rig) = host(&fleet).await;
        manager.clear_shared(tenant("a")).await.unwrap();
        let [marks] = fleet.slow.keys()[..] else { panic!() };
        assert!(fleet.slow.delete(marks));
        pass(3).await;
        manager.close().await.unwrap();
        assert!(fleet.slow.delete(marks));
        let _again = rig.open(&[store()]).await;
        pass(3).await;
        assert_eq!(fleet.slow.keys(), [marks]);
    }
}

#[tokio::test(start_paused = true)]
async fn two_hosts_that_clear_at_once_both_have_their_way() {
    for fleet in fleets() {
        let chains = ["a", "b", "c"].map(|salt| chain_of_tenant(salt, 2));
        let hosts = [host(&fleet).await, host(&fleet).await, host(&fleet).await];
        for chain in &chains {
            put_all(&hosts[2].0, chain).await;
        }
        let gate = fleet.slow.gate(Op::Put);
        let both = async {
            gate.arrived(2).await;
            gate.open();
        };
        let (first, second) = (&hosts[0].0, &hosts[1].0);
        let cleared =
            tokio::join!(first.clear_shared(tenant("a")), second.clear_shared(tenant("b")), both);
        assert_eq!(cleared, (Ok(()), Ok(()), ()));
        pass(9).await;
        for (chain, left) in chains.iter().zip([0, 0, 2]) {
            assert_eq!(get(&hosts[2].0, chain, PAGE).await, left);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_only_host_follows_the_clears_of_others() {
    let (fleet, a) = (fleet(), chain_of_tenant("a", 3));
    let ((writer, _state), rig) = (host(&fleet).await, fleet.with_new_state());
    let reader = rig.open(&[cpu(MIB), with(store(), "read_only", json!(true))]).await;
    put_all(&writer, &a).await;
    assert_eq!(get(&reader, &a, PAGE).await, 3);
    writer.clear_shared(tenant("a")).await.unwrap();
    pass(3).await;
    assert_eq!(hits(&reader, &a).await, 0);
    put_all(&writer, &a).await;
    assert_eq!(get(&reader, &a, PAGE).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_local_clear_holds_for_a_store_that_was_read_only_or_not_in_the_config() {
    for tiers in [vec![cpu(MIB)], vec![with(store(), "read_only", json!(true))]] {
        let (rig, a) = (fleet(), chain_of_tenant("a", 3));
        let manager = rig.open(&[store()]).await;
        put_all(&manager, &a).await;
        manager.close().await.unwrap();
        let manager = rig.open(&tiers).await;
        manager.clear(tenant("a")).await.unwrap();
        manager.close().await.unwrap();

        let manager = rig.open(&[store()]).await;
        assert_eq!(hits(&manager, &a).await, 0);
        put_all(&manager, &a).await;
        assert_eq!(get(&manager, &a, PAGE).await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_local_clear_holds_although_the_store_had_lost_its_list_at_the_time() {
    // The generations of the two lists are random, and either may be the higher.
    for _ in 0..10 {
        let (fleet, a) = (fleet(), chain_of_tenant("a", 3));
        let (first, rig) = host(&fleet).await;
        first.clear(tenant("other")).await.unwrap();
        let marks = fleet.slow.keys()[0];
        put_all(&first, &a).await;
        first.close().await.unwrap();
        assert!(fleet.slow.delete(marks));

        let (fresh, _state) = host(&fleet).await;
        for salt in ["a", "x", "y", "z"] {
            fresh.clear(tenant(salt)).await.unwrap();
            assert_eq!(hits(&fresh, &a).await, 0);
        }
        let first = rig.open(&[store()]).await;
        pass(10).await;
        assert_eq!((hits(&fresh, &a).await, get(&first, &a, PAGE).await), (0, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_clear_fails_for_a_store_that_is_no_longer_in_the_config() {
    let rig = fleet();
    rig.open(&[store()]).await.close().await.unwrap();
    let error = rig.open(&[cpu(MIB)]).await.clear_shared(Scope::All).await.unwrap_err();
    assert!(error.to_string().contains("a shared tier that is not in the config"), "{error}");
}
