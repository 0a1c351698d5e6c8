//! `kvrack clear`, with and without `--shared`.

use kvrack::Namespace;
use serde_json::json;

use super::store::Store;
use crate::{
    host::{host, open},
    rig::{CHUNK, Process, eventually, get, put},
};

on_every_store!(a_clear_reaches_the_store_only_when_asked_and_then_only_its_own_records);

#[tokio::main]
async fn a_clear_reaches_the_store_only_when_asked_and_then_only_its_own_records(store: Store) {
    let chains = [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")].map(|(model, salt)| {
        let namespace = Namespace::builder(model).salt(salt).chunk_tokens(1).build().unwrap();
        namespace.chain(&[1, 2]).unwrap()
    });
    // The others start as ours does, and one lies inside it.
    let prefixes = ["kv/", "kv2/", "kv/old/"];
    let [ours, others @ ..] = prefixes.map(|prefix| store.tier_with(json!({"prefix": prefix})));
    let fill = async |tier| {
        let manager = open(&host(tier)).await;
        for chain in &chains {
            put(&manager, chain, CHUNK).await;
        }
        manager.close().await.unwrap();
    };
    for tier in others {
        fill(tier).await;
    }
    for name in ["foreign", "kv/foreign", "kv/v1/foreign", "kv/v1:foreign"] {
        store.write(name, b"not a record");
    }
    let not_ours = store.names();
    fill(ours.clone()).await;

    let server = host(ours.clone());
    let _serving = Process::start(&mut server.command("serve -c kv.yaml"), "ready");
    let client = kvrack::connect(server.path("kv.sock")).await.unwrap();
    eventually(async || (get(&client, &chains[0]).await == 2).then_some(())).await;
    for (args, notes, left) in [
        ("--all", &["add --shared"][..], [2, 2, 2, 2]),
        ("--model a --shared", &[], [0, 0, 2, 2]),
        ("--tenant x --shared", &[], [0, 0, 0, 2]),
        ("--all --shared", &[], [0, 0, 0, 0]),
    ] {
        server.run(&format!("clear -c kv.yaml {args}")).ends(0, notes);
        for manager in [&client, &open(&host(ours.clone())).await] {
            for (chain, left) in chains.iter().zip(left) {
                assert_eq!(get(manager, chain).await, left, "{args}");
            }
        }
    }
    assert_eq!(store.names(), not_ours);
}
