//! Nothing that was cleared returns.

use std::{path::PathBuf, sync::Arc};

use kvrack_backend::{Backend, Description, Factory, Result, Settings, async_trait};
use kvrack_manager::{Chain, Manager, Namespace, Scope, Wait, service};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::json;

use crate::rig::*;

/// The one file in `state_dir` whose name starts so.
fn state_file(rig: &Rig, start: &str) -> PathBuf {
    let files = std::fs::read_dir(rig.state.path()).unwrap().map(Result::unwrap);
    let files = files.filter(|file| file.file_name().to_str().unwrap().starts_with(start));
    let [file] = &files.collect::<Vec<_>>()[..] else { panic!("not one file {start}*") };
    file.path()
}

pub(crate) fn chain_of_tenant(salt: &str, chunks: usize) -> Chain {
    chain_in(&Namespace::builder("model").salt(salt).chunk_tokens(1).build().unwrap(), 1, chunks)
}

pub(crate) fn tenant(salt: &str) -> Scope {
    Scope::Tenant(salt.into())
}

/// How many chunks a clear reports.
pub(crate) async fn cleared(manager: &Manager, scope: Scope, shared: bool) -> u64 {
    service::of(manager).clear(scope, shared).await.unwrap().chunks
}

/// A rig whose mock holds 3 chunks of tenant `a` and 5 of tenant `b`.
async fn two_tenants() -> (Rig, [Chain; 2]) {
    let (rig, chains) = (Rig::new(), [chain_of_tenant("a", 3), chain_of_tenant("b", 5)]);
    let manager = rig.cold(&[slow(MIB)], &chains[0], PAGE).await;
    put(&manager, &chains[1], PAGE).await;
    manager.close().await.unwrap();
    (rig, chains)
}

#[tokio::test(start_paused = true)]
async fn a_clear_takes_its_scope_and_no_more_also_from_a_tier_that_removes_nothing() {
    let owners = [("m", "a"), ("m", "b"), ("n", "a"), ("n", "")];
    let chains = owners.map(|(model, salt)| {
        chain_in(&Namespace::builder(model).salt(salt).build().unwrap(), 1, 2)
    });
    let scopes = [
        (Scope::All, [0, 0, 0, 0]),
        (Scope::Model("m".into()), [0, 0, 2, 2]),
        (Scope::Tenant("a".into()), [0, 2, 0, 2]),
    ];
    for (scope, left) in scopes {
        let (rig, tiers) = (Rig::new(), [cpu(MIB), slow(MIB)]);
        let mut manager = rig.open(&tiers).await;
        for chain in &chains {
            put(&manager, chain, PAGE).await;
        }
        manager.flush().await.unwrap();
        rig.slow.fail(Op::Remove, Fault::Error);
        let error = manager.clear(scope).await.unwrap_err().to_string();
        assert!(
            error.starts_with("tier \"slow\": ") && error.ends_with("clear again then"),
            "{error}"
        );
        assert_eq!(rig.slow.keys().len(), 8);
        for _ in 0..2 {
            for (chain, left) in chains.iter().zip(left) {
                assert_eq!(get(&manager, chain, PAGE).await, left);
            }
            let _ = manager.close().await;
            rig.slow.heal();
            manager = rig.open(&tiers).await;
        }
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_lands_after_a_clear_does_not_return_after_a_restart() {
    let (rig, prompt) = (Rig::new(), chain(1, 3));
    let manager = rig.open(&[cpu(MIB), slow(MIB)]).await;
    let gate = rig.slow.gate(Op::Put);
    put(&manager, &prompt, PAGE).await;
    gate.arrived(3).await;
    manager.clear(Scope::All).await.unwrap_err();
    gate.open();
    tokio::task::yield_now().await;
    let _ = manager.close().await;
    assert_eq!(rig.slow.keys().len(), 3);

    let manager = rig.open(&[slow(MIB)]).await;
    assert_eq!(hits(&manager, &prompt).await, 0);
    assert_at_rest(&rig, &manager).await;
}

/// Another backend for the same store, as `gds` is for that of `disk`.
struct Sibling(Mock);

#[async_trait]
impl Factory for Sibling {
    fn name(&self) -> &str {
        "sibling"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        self.0.describe(settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        self.0.open(settings).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_clear_holds_when_another_backend_opens_the_store() {
    let (rig, prompt) = (Rig::new(), chain(1, 3));
    let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
    rig.slow.fail(Op::Remove, Fault::Error);
    manager.clear(Scope::All).await.unwrap_err();
    let _ = manager.close().await;
    rig.slow.heal();
    assert_eq!(rig.slow.keys().len(), 3);

    let builder = rig.builder(&[with(slow(MIB), "type", "sibling".into())]);
    let manager = builder.backend(Sibling(rig.slow.clone())).open().await.unwrap();
    assert_eq!(hits(&manager, &prompt).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_store_or_a_load_that_is_under_way_brings_nothing_back() {
    let (rig, old, new) = (Rig::new(), chain(1, 3), chain(2, 3));
    let manager = rig.cold(&[cpu(MIB), slow(MIB)], &old, PAGE).await;
    let mut store = manager.store(&new, 0..3, PAGE, Wait::ForRoom).unwrap();
    let slot = store.next().await.unwrap();
    let lease = manager.lookup(&old).await;
    let mut load = lease.load(0..3);
    assert!(load.next().await.is_some());

    manager.clear(Scope::All).await.unwrap();
    store.commit(slot);
    assert!(store.next().await.is_none() && load.next().await.is_none());
    assert_eq!((store.finish().await.unwrap(), status(&manager).dropped_chunks), (0, 3));
    assert!(status(&manager).tiers.iter().all(|tier| tier.chunks == 0));
}

#[tokio::test(start_paused = true)]
async fn what_is_stored_after_a_clear_has_the_new_bytes_and_survives() {
    let (rig, prompt, tiers) = (Rig::new(), chain(1, 2), [slow(MIB)]);
    let manager = rig.open(&tiers).await;
    let gate = rig.slow.gate(Op::Put);
    manager.put(&prompt, &[b"old", b"old"], Wait::ForRoom).await.unwrap();
    gate.arrived(2).await;
    let store_anew = async {
        pass(1).await;
        assert_eq!(put(&manager, &prompt, PAGE).await, 2);
        assert_eq!(get(&manager, &prompt, PAGE).await, 2);
        gate.open();
    };
    tokio::join!(manager.clear(Scope::All), store_anew).0.unwrap();
    manager.close().await.unwrap();
    assert_eq!(get(&rig.open(&tiers).await, &prompt, PAGE).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_list_of_clears_that_is_damaged_or_newer_stops_the_start() {
    let rig = Rig::new();
    rig.open(&[slow(MIB)]).await.clear(Scope::All).await.unwrap();
    let file = state_file(&rig, "cleared-");
    for (text, fix) in [("{\"all\": ", "clear again"), ("{\"version\": 3}", "newer kvrack")] {
        std::fs::write(&file, text).unwrap();
        let error = rig.builder(&[slow(MIB)]).open().await.unwrap_err().to_string();
        assert!(error.starts_with(file.to_str().unwrap()) && error.ends_with(fix), "{error}");
    }
    std::fs::remove_file(&file).unwrap();
    std::os::unix::fs::symlink(&file, &file).unwrap();
    assert!(rig.builder(&[slow(MIB)]).open().await.is_err());

    std::fs::remove_file(&file).unwrap();
    std::fs::write(&file, r#"{"version":1,"all":1,"models":{"2":3},"tenants":{}}"#).unwrap();
    rig.open(&[slow(MIB)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_read_from_before_a_clear_cannot_cost_what_was_stored_after_it() {
    let (rig, prompt) = (Rig::new(), chain(1, 1));
    let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
    let gate = rig.slow.gate(Op::Get);
    let store_anew = async {
        gate.arrived(1).await;
        manager.clear(Scope::All).await.unwrap();
        put(&manager, &prompt, 2 * PAGE).await;
        manager.flush().await.unwrap();
        gate.open();
    };
    assert_eq!(tokio::join!(get(&manager, &prompt, PAGE), store_anew).0, 0);
    assert_eq!(get(&manager, &prompt, 2 * PAGE).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_large_clear_lets_lookups_in_and_takes_what_is_stored_meanwhile_too() {
    let (rig, large, late) = (Rig::new(), chain(1, 5000), chain(2, 3));
    let kept = chain_in(&Namespace::builder("other").build().unwrap(), 1, 3);
    let manager = rig.open(&[cpu(32 * MIB)]).await;
    for chain in [&large, &kept] {
        put(&manager, chain, 1).await;
    }
    let meanwhile = async {
        assert!((100..5000).contains(&tier(&manager, "cpu").chunks));
        assert_eq!((hits(&manager, &kept).await, put(&manager, &late, 1).await), (3, 0));
    };
    tokio::join!(biased; manager.clear(Scope::Model("model".into())), meanwhile).0.unwrap();
    assert_eq!((get(&manager, &kept, 1).await, tier(&manager, "cpu").chunks), (3, 3));
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_clear_counts_each_chunk_once_and_has_the_store_wiped() {
    let (rig, chains) = two_tenants().await;
    let manager = rig.open(&[cpu(MIB), slow(MIB)]).await;
    assert_eq!((get(&manager, &chains[0], PAGE).await, rig.slow.count(Op::Wipe)), (3, 0));
    assert_eq!((cleared(&manager, tenant("a"), false).await, rig.slow.count(Op::Wipe)), (3, 1));
    assert_eq!(cleared(&manager, tenant("mistyped"), false).await, 0);

    rig.slow.fail(Op::Wipe, Fault::Error);
    manager.clear(tenant("b")).await.unwrap_err();
    rig.slow.heal();
    let wipes = rig.slow.count(Op::Wipe);
    pass(100).await;
    assert_eq!(rig.slow.count(Op::Wipe), wipes + 1, "it is tried again by itself, once");
}

#[tokio::test(start_paused = true)]
async fn a_clear_erases_a_tier_that_the_config_no_longer_names() {
    let (rig, [a, b]) = two_tenants().await;
    let without = rig.open(&[cpu(MIB)]).await;
    assert_eq!(cleared(&without, tenant("a"), false).await, 3);
    assert_eq!((records(&rig.slow).len(), rig.slow.count(Op::Wipe) > 0), (5, true));

    let manager = rig.with_new_state().open(&[slow(MIB)]).await;
    assert_eq!((get(&manager, &a, PAGE).await, get(&manager, &b, PAGE).await), (0, 5));
}

#[tokio::test(start_paused = true)]
async fn a_clear_names_an_absent_tier_that_it_cannot_reach_and_the_way_to_forget_it() {
    let (rig, [a, b]) = two_tenants().await;
    let (without, entry) = (rig.open(&[cpu(MIB)]).await, state_file(&rig, "store-"));
    rig.slow.fail(Op::Scan, Fault::Error);
    let error = without.clear(tenant("a")).await.unwrap_err().to_string();
    let advice = format!("delete {} if it is gone for good", entry.display());
    assert!(error.starts_with("tier \"slow\"") && error.ends_with(&advice), "{error}");
    std::fs::remove_file(entry).unwrap();
    without.clear(tenant("a")).await.unwrap();

    // It has no marks of its own, and adopts those that were left for it.
    rig.slow.heal();
    let manager = rig.open(&[slow(MIB)]).await;
    assert_eq!((get(&manager, &a, PAGE).await, get(&manager, &b, PAGE).await), (0, 5));
    assert_eq!((records(&rig.slow).len(), rig.slow.keys().len()), (5, 6));
}

#[tokio::test(start_paused = true)]
async fn another_running_manager_of_this_host_is_named_and_erases_the_chunks_within_seconds() {
    let (rig, [a, b]) = two_tenants().await;
    let (other, without) = (rig.open(&[cpu(MIB), slow(MIB)]).await, rig.open(&[cpu(MIB)]).await);
    assert_eq!(get(&other, &a, PAGE).await, 3);
    let notes = service::of(&without).clear(tenant("a"), false).await.unwrap().notes;
    assert!(notes.concat().starts_with("tier \"slow\" belongs to another running"), "{notes:?}");
    pass(3).await;
    assert_eq!((hits(&other, &a).await, get(&other, &b, PAGE).await), (0, 5));
    assert_eq!((records(&rig.slow).len(), rig.slow.count(Op::Wipe)), (5, 1));
    put(&other, &a, PAGE).await;
    pass(10).await;
    assert_eq!(get(&other, &a, PAGE).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_this_host_has_never_met_adopts_its_clears() {
    let (elsewhere, [a, b]) = two_tenants().await;
    let rig = elsewhere.with_new_state();
    rig.open(&[cpu(MIB)]).await.clear(tenant("a")).await.unwrap();
    let manager = rig.open(&[slow(MIB)]).await;
    assert_eq!((get(&manager, &a, PAGE).await, get(&manager, &b, PAGE).await), (0, 5));
}

#[tokio::test(start_paused = true)]
async fn a_clear_evicts_nothing_from_an_absent_tier_that_has_grown_since_its_start() {
    let (rig, b) = (Rig::new(), chain_of_tenant("b", 50));
    let manager = rig.open(&[slow(10 * PAGE)]).await;
    manager.resize("slow", MIB as u64, std::time::Duration::from_secs(1)).await.unwrap();
    put(&manager, &b, PAGE).await;
    manager.close().await.unwrap();
    rig.open(&[cpu(MIB)]).await.clear(tenant("a")).await.unwrap();
    assert_eq!(get(&rig.open(&[slow(MIB)]).await, &b, PAGE).await, 50);
}

#[tokio::test(start_paused = true)]
async fn the_marks_in_one_store_clear_another_that_returns_to_a_new_container() {
    let ((rig, [a, b]), near) = (two_tenants().await, Mock::new("near").persistent());
    let near_tier = json!({"type": "near", "capacity": "1MiB"});
    let first = rig.with_new_state();
    let manager = first.builder(std::slice::from_ref(&near_tier)).backend(near.clone());
    let manager = manager.open().await.unwrap();
    manager.clear(tenant("a")).await.unwrap();
    manager.close().await.unwrap();

    let second = rig.with_new_state();
    let manager = second.builder(&[near_tier, slow(MIB)]).backend(near).open().await.unwrap();
    assert_eq!((get(&manager, &a, PAGE).await, get(&manager, &b, PAGE).await), (0, 5));
    assert_eq!(records(&rig.slow).len(), 5);
}
