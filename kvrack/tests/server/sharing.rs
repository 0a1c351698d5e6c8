//! What clients get from a server that is well.

use kvrack::{
    ErrorKind, Namespace, TierState, Wait,
    mock::{Mock, Op},
};
use serde_json::{Value, json};

use crate::rig::{CHUNK, Rig, get, payload, prompt, put};

#[tokio::test]
async fn one_client_hits_what_another_stored_and_nothing_is_held_afterwards() {
    let rig = Rig::new();
    let _server = rig.serve();
    let (writer, reader) = (rig.connect().await, rig.connect().await);
    for (model, chunks, len) in [("small", 700, 96), ("large", 3, 1 << 20)] {
        let chain = prompt(model, chunks);
        assert_eq!(put(&writer, &chain.prefix(1), len).await, 1);
        assert_eq!(put(&writer, &chain, len).await, chunks);
        assert_eq!(get(&reader, &chain).await, chunks);
        let second = reader.claim(&chain, 1..2).await.load(1..2).next().await.unwrap();
        assert!(second.bytes().unwrap() == payload(&chain, 1, len));
    }
    assert_eq!(get(&reader, &prompt("other", 3)).await, 0);
    let holds_nothing = |client: &kvrack_server::ClientStatus| client.leases + client.grants == 0;
    let report =
        rig.until(|it| it.status.leases == 0 && it.clients.iter().all(holds_nothing)).await;
    assert_eq!(report.status.stored_chunks, 703);
}

#[tokio::test]
async fn only_a_slot_that_is_committed_to_its_own_store_is_published() {
    let rig = Rig::new();
    let _server = rig.serve();
    let client = rig.connect().await;
    let begin = |model| client.store(&prompt(model, 2), 0..2, CHUNK, Wait::ForRoom).unwrap();
    let (mut one, mut other) = (begin("one"), begin("other"));
    drop(other.next().await);
    other.commit(one.next().await.unwrap());
    assert_eq!((one.finish().await.unwrap(), other.finish().await.unwrap()), (0, 0));
    rig.until(|report| report.status.pool.used_bytes == 0).await;
}

#[tokio::test]
async fn a_chunk_that_can_never_be_stored_is_an_error() {
    let rig = Rig::new();
    let _server = rig.serve();
    let (client, chain) = (rig.connect().await, prompt("m", 1));
    let error = client.store(&chain, 0..1, 17 << 20, Wait::Never).unwrap_err();
    assert!(error.to_string().contains("does not fit the pool of 16 MiB"), "{error}");
    let error = client.put(&chain, &[vec![0; 9 << 20]], Wait::Never).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains("fits no tier"));
}

#[tokio::test]
async fn closing_ends_one_client_and_its_leases_but_not_a_buffer_in_use() {
    let rig = Rig::new();
    let _server = rig.serve();
    let (client, chain) = (rig.connect().await, prompt("m", 1));
    put(&client, &chain, CHUNK).await;
    let lease = client.lookup(&chain).await;
    let chunk = lease.load(0..1).next().await.unwrap();
    client.close().await.unwrap();
    assert_eq!(get(&client, &chain).await, 0);
    assert_eq!(client.store(&chain, 0..1, 1, Wait::Never).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(rig.until(|report| report.status.leases == 0).await.clients[0].grants, 1);
    drop(chunk);
    rig.until(|report| report.clients.is_empty()).await;
    assert_eq!(get(&rig.connect().await, &chain).await, 1);
}

#[tokio::test]
async fn ram_hits_are_served_while_a_tier_is_being_scanned() {
    let tiers = json!([{"type": "cpu", "capacity": "8MiB"}, {"type": "slow"}]);
    let (rig, mock) = (Rig::with(json!({"tiers": tiers})), Mock::new("slow").persistent());
    let scan = mock.gate(Op::Scan);
    rig.embed(&mock).await;
    let (client, chain) = (rig.connect().await, prompt("m", 4));
    assert_eq!((put(&client, &chain, CHUNK).await, get(&client, &chain).await), (4, 4));
    assert_eq!(client.status().await.unwrap().tiers[1].state, TierState::Recovering);
    scan.open();
    rig.until(|report| report.status.tiers[1].state == TierState::Ready).await;
}

#[tokio::test]
async fn a_slow_load_delays_no_lookup_and_a_client_can_flush_and_verify() {
    let (rig, mock) = (Rig::with(json!({"tiers": [{"type": "slow"}]})), Mock::new("slow"));
    rig.embed(&mock).await;
    let (client, chain) = (rig.connect().await, prompt("m", 4));
    put(&client, &chain, CHUNK).await;
    client.flush().await.unwrap();
    let reads = mock.gate(Op::Get);
    let meanwhile = async {
        reads.arrived(1).await;
        assert_eq!(client.lookup(&chain).await.chunks(), 4);
        reads.open();
    };
    assert_eq!(tokio::join!(get(&client, &chain), meanwhile).0, 4);

    let mut heard = (0, 0);
    let verified = client.verify(|done, total| heard = (done, total)).await.unwrap();
    assert_eq!((verified[0].chunks, heard), (4, (4, 4)));
}

#[tokio::test]
async fn status_shows_why_two_clients_miss_each_other_and_never_a_salt() {
    let rig = Rig::new();
    let _server = rig.serve();
    let (one, other) = (rig.connect().await, rig.connect().await);
    let chain = |dtype: &str| {
        Namespace::builder("m").dtype(dtype).salt("secret").build().unwrap().chain(&[]).unwrap()
    };
    for dtype in (0..40).map(|number| number.to_string()) {
        other.lookup(&chain(&dtype)).await;
    }
    one.lookup(&chain("bf16")).await;

    let text = rig.run("kvrack status --config kv.yaml", 0);
    assert!(text.contains("dtype *") && !text.contains("model *") && !text.contains("secret"));
    let json = rig.run("kvrack status --socket run/kv.sock --json", 0);
    let json: Value = serde_json::from_str(&json).unwrap();
    let clients = &json["clients"];
    assert!(json["tiers"][0]["name"] == "cpu" && clients[0]["pid"] == std::process::id());
    assert_eq!(
        clients[0]["namespaces"],
        json!([{"chunk_tokens": "256", "dtype": "bf16", "model": "m"}])
    );
    assert_eq!(clients[1]["namespaces"].as_array().unwrap().len(), 16);
}

#[tokio::test]
async fn clear_takes_one_tenant_one_model_or_all() {
    let rig = Rig::new();
    let _server = rig.serve();
    let client = rig.connect().await;
    let chains = [("a", "x"), ("a", "y"), ("b", "y")].map(|(model, salt)| {
        Namespace::builder(model).salt(salt).build().unwrap().chain(&[0; 256]).unwrap()
    });
    for chain in &chains {
        put(&client, chain, CHUNK).await;
    }
    assert!(rig.run("kvrack clear --config kv.yaml", 2).contains("--all"));
    for (cleared, which) in ["--tenant x", "--model a --json", "--all"].into_iter().enumerate() {
        rig.run(&format!("kvrack clear --config kv.yaml {which}"), 0);
        for (at, chain) in chains.iter().enumerate() {
            assert_eq!(get(&client, chain).await, usize::from(at > cleared));
        }
    }
}
