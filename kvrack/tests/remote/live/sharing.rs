//! What one host stores, another hits.

use serde_json::json;

use super::store::Store;
use crate::{
    host::{CHUNKS, DISTINCT, REPLAY, Replayed, host, open, trace, with},
    rig::{CHUNK, get, prompt, put},
};

/// The hits of a host that has only its own chunks.
const ALONE: u64 = CHUNKS - DISTINCT;

on_every_store!(
    a_second_host_hits_all_that_the_first_stored,
    the_plugin_and_the_linked_backend_read_each_others_records,
    a_chunk_that_is_there_is_not_uploaded_again,
    four_hosts_that_write_the_same_keys_leave_valid_records,
    a_record_deleted_or_damaged_from_outside_is_a_miss_and_is_stored_again,
    a_record_that_vanishes_under_a_running_host_is_a_miss_and_is_stored_again,
    a_read_only_tier_hits_and_writes_nothing,
);

fn a_second_host_hits_all_that_the_first_stored(store: Store) {
    Replayed::on(store.tier()).has(ALONE, json!({"hit_chunks": 0, "written_chunks": DISTINCT}));
    Replayed::on(store.tier()).has(CHUNKS, json!({"hit_chunks": DISTINCT, "written_chunks": 0}));
}

fn the_plugin_and_the_linked_backend_read_each_others_records(store: Store) {
    let library = kvrack_tests::plugin(&format!("kvrack-plugin-{}", store.kind()));
    let plugin = json!({"library": library, "options": store.tier()["options"]});
    for (first, writer, reader) in [(0, &plugin, &store.tier()), (100, &store.tier(), &plugin)] {
        for (tier, hits) in [(writer, ALONE), (reader, CHUNKS)] {
            let host = host(tier.clone());
            host.write("trace", trace(first));
            Replayed::of(host.run(REPLAY)).has(hits, json!({"shared": true, "last_error": null}));
        }
    }
}

#[test]
fn redis_is_another_name_for_valkey() {
    let store = Store::valkey();
    Replayed::on(with(store.tier(), json!({"type": "redis"})));
    assert_eq!(Replayed::on(store.tier()).hits, CHUNKS);
}

#[tokio::main]
async fn a_chunk_that_is_there_is_not_uploaded_again(store: Store) {
    // Neither looks first, as two hosts that compute the same prompt at once have both missed.
    for (chunks, written, skipped) in [(5, 5, 0), (8, 3, 5)] {
        let manager = open(&host(store.tier())).await;
        assert_eq!(put(&manager, &prompt("model", chunks), CHUNK).await, chunks);
        manager.flush().await.unwrap();
        let tier = &manager.status().await.unwrap().tiers[1];
        assert_eq!((tier.written_chunks, tier.skipped_writes), (written, skipped));
    }
}

fn four_hosts_that_write_the_same_keys_leave_valid_records(store: Store) {
    let traces: String = (100..105).map(trace).collect();
    let [last, writers @ ..] = [(); 5].map(|()| host(store.tier()));
    writers.iter().chain([&last]).for_each(|host| host.write("trace", &traces));
    for child in writers.each_ref().map(|host| host.command(REPLAY).spawn().unwrap()) {
        let Replayed { tier, .. } = Replayed::of(child.wait_with_output().unwrap().into());
        assert!(tier["failed_writes"] == 0 && tier["damaged_chunks"] == 0, "{tier}");
    }
    Replayed::of(last.run(REPLAY)).has(5 * CHUNKS, json!({"hit_chunks": 5 * DISTINCT}));
}

fn a_record_deleted_or_damaged_from_outside_is_a_miss_and_is_stored_again(store: Store) {
    Replayed::on(store.tier());
    let names = store.names();
    let overwrite = |store: &Store, name: &str| store.write(name, b"no record");
    for harm in [Store::delete, Store::damage, overwrite] {
        harm(&store, &names[0]);
        let mending = Replayed::on(store.tier());
        assert!(mending.hits < CHUNKS && mending.tier["written_chunks"] == 1, "{mending:?}");
        Replayed::on(store.tier()).has(CHUNKS, json!({"damaged_chunks": 0}));
        assert_eq!(store.names(), names);
    }
}

#[tokio::main]
async fn a_record_that_vanishes_under_a_running_host_is_a_miss_and_is_stored_again(store: Store) {
    let (writer, reader) = (open(&host(store.tier())).await, open(&host(store.tier())).await);
    let chain = prompt("model", 1);
    put(&writer, &chain, CHUNK).await;
    writer.flush().await.unwrap();
    assert_eq!(reader.lookup(&chain).await.chunks(), 1);

    let names = store.names();
    names.iter().for_each(|name| store.delete(name));
    assert_eq!(get(&reader, &chain).await, 0);
    put(&reader, &chain, CHUNK).await;
    reader.flush().await.unwrap();
    assert_eq!(store.names(), names);
}

fn a_read_only_tier_hits_and_writes_nothing(store: Store) {
    let read_only = with(store.tier(), json!({"read_only": true}));
    Replayed::on(read_only.clone()).has(ALONE, json!({"written_chunks": 0, "dropped_writes": 0}));
    assert_eq!(store.names(), [""; 0]);
    Replayed::on(store.tier());
    Replayed::on(read_only).has(CHUNKS, json!({"hit_chunks": DISTINCT}));
}
