//! Two servers that encrypt and compress every tier but RAM.

use kvrack::Chain;
use serde_json::{Value, json};

use super::{
    server::{Server, config, contents, has, has_payload, prompt_of, until},
    store::Store,
};
use crate::{rig::get, sandbox::Sandbox};

on_every_store!(
    no_file_object_or_value_shows_a_payload_or_confirms_a_prompt,
    a_fleet_moves_to_a_new_key_and_loses_nothing,
);

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("old.key", "0123456789abcdef".repeat(4) + "\n");
    sandbox.write("new.key", "fedcba9876543210".repeat(4) + "\n");
    sandbox
}

fn encrypted(store: &Store, keys: &[&str], compression: &str) -> Value {
    let keys = json!({"encryption": {"key_files": keys}});
    config(store, keys, &json!({"compression": compression}))
}

/// Whether they have any key of the chain or any part of it, as bytes or in hexadecimal.
fn names_a_chunk(bytes: &[u8], chain: &Chain) -> bool {
    let is_there = |key: &kvrack::Key| {
        has(bytes, &key.as_bytes()[16..24]) || has(bytes, &key.to_string().as_bytes()[32..48])
    };
    chain.keys().iter().any(is_there)
}

fn files(sandbox: &Sandbox) -> Vec<u8> {
    contents(["disk", "mmap", "state"].map(|folder| sandbox.list(folder)).concat())
}

#[tokio::main]
async fn no_file_object_or_value_shows_a_payload_or_confirms_a_prompt(store: Store) {
    for compression in ["none", "lossless"] {
        let config = encrypted(&store, &["old.key"], compression);
        let first = Server::start(sandbox(), &config).await;
        let (second, prompt) =
            (Server::start(sandbox(), &config).await, prompt_of(compression, "a", 4));
        first.put(&prompt).await;
        assert_eq!(get(&second.client, &prompt).await, 4);
        let second = second.stop().await;
        for bytes in [files(&first.sandbox), files(&second), store.contents()] {
            assert!(bytes.len() > 4096 && !names_a_chunk(&bytes, &prompt));
        }
        let second = Server::start(second, &config).await;
        assert_eq!(second.client.status().await.unwrap().tiers[1].chunks, 4);
        assert_eq!(get(&second.client, &prompt).await, 4);
        first.clear("--tenant a --shared").ok();
        until(async || get(&second.client, &prompt).await == 0 && store.names().len() == 1).await;
    }

    // The same search does find them without encryption, and those records are then no hits.
    let (plain, prompt) = (Server::plain(&store).await, prompt_of("plain", "a", 4));
    plain.put(&prompt).await;
    for bytes in [files(&plain.sandbox), store.contents()] {
        assert!(names_a_chunk(&bytes, &prompt) && has_payload(&bytes, &prompt));
    }
    let sealed = Server::start(sandbox(), &encrypted(&store, &["old.key"], "none")).await;
    assert_eq!(get(&sealed.client, &prompt).await, 0);
}

#[tokio::main]
async fn a_fleet_moves_to_a_new_key_and_loses_nothing(store: Store) {
    let with_keys = |keys: &[&str]| encrypted(&store, keys, "none");
    let (before, during) = (prompt_of("before", "", 3), prompt_of("during", "", 3));
    let first = Server::start(sandbox(), &with_keys(&["old.key"])).await;
    first.put(&before).await;
    let first = Server::start(first.stop().await, &with_keys(&["new.key", "old.key"])).await;
    first.put(&during).await;
    for keys in [["old.key", "new.key"], ["new.key", "old.key"]] {
        let second = Server::start(sandbox(), &with_keys(&keys)).await;
        assert_eq!(
            (get(&second.client, &before).await, get(&second.client, &during).await),
            (3, 3)
        );
    }

    let (first, done) = (first.stop().await, with_keys(&["new.key"]));
    first.write("new.yaml", done.to_string());
    first.run("serve -c new.yaml").ends(2, &["key_files does not list", "kvrack migrate --config"]);
    let report = first.run("migrate -c kv.yaml --json").ok().json();
    let counts =
        json!({"name": "disk", "converted_chunks": 3, "erased_chunks": 0, "kept_chunks": 3});
    assert_eq!(report["tiers"][0], counts);
    let first = Server::start(first, &done).await;
    assert_eq!((get(&first.client, &before).await, get(&first.client, &during).await), (3, 3));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_that_a_refused_start_names_encrypts_a_plain_store_and_leaves_no_plain_byte() {
    let (store, prompt) = (Store::valkey(), prompt_of("m", "", 4));
    let server = Server::start(sandbox(), &config(&store, json!({}), &json!({}))).await;
    server.put(&prompt).await;
    let (sandbox, config) = (server.stop().await, encrypted(&store, &["old.key"], "none"));
    sandbox.write("kv.yaml", config.to_string());
    let said = sandbox.run("serve -c kv.yaml").ends(2, &["4 chunks that are not encrypted"]).stderr;
    assert!(has_payload(&files(&sandbox), &prompt));
    sandbox.run(said.split('`').nth(1).unwrap().strip_prefix("kvrack ").unwrap()).ok();
    assert!(!names_a_chunk(&files(&sandbox), &prompt));
    assert_eq!(get(&Server::start(sandbox, &config).await.client, &prompt).await, 4);
}
