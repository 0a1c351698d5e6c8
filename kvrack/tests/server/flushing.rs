//! What a flush may vouch for, with other clients and across restarts.

use kvrack::mock::{Fault, Mock, Op};
use serde_json::json;

use crate::rig::{CHUNK, Rig, eventually, prompt, put};

#[tokio::test]
async fn every_client_hears_once_of_a_loss_whoever_flushes_first() {
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "capacity": "8MiB"}, {"type": "far"}]}));
    let (mock, chain) = (Mock::new("far").persistent(), prompt("m", 4));
    rig.embed(&mock).await;
    let (writer, other) = (rig.connect().await, rig.connect().await);
    mock.fail_key(Op::Put, chain.keys()[3], Fault::Error);
    assert_eq!(put(&writer, &chain, CHUNK).await, 4);
    for client in [&other, &writer] {
        let error = client.flush().await.unwrap_err().to_string();
        assert!(error.contains("1 chunks were not written"), "{error}");
    }
    for client in [&other, &writer, &rig.connect().await] {
        assert_eq!(client.flush().await, Ok(()));
    }
}

#[tokio::test]
async fn a_new_server_does_not_vouch_for_what_a_killed_one_had_not_flushed() {
    let rig = Rig::new();
    let server = rig.serve();
    let (flushed, unflushed) = (rig.connect().await, rig.connect().await);
    put(&flushed, &prompt("a", 4), CHUNK).await;
    flushed.flush().await.unwrap();
    put(&unflushed, &prompt("b", 4), CHUNK).await;
    drop(server);
    let _server = rig.serve();
    for client in [&flushed, &unflushed] {
        eventually(async || client.status().await.ok()).await;
    }
    let error = unflushed.flush().await.unwrap_err().to_string();
    assert!(error.contains("has restarted"), "{error}");
    assert_eq!((flushed.flush().await, unflushed.flush().await), (Ok(()), Ok(())));
}
