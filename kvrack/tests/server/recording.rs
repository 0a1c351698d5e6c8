//! The trace that a server records of its lookups.

use std::{fs, os::unix::fs::PermissionsExt};

use kvrack::{Namespace, mock::Mock};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::rig::Rig;

fn rig(record: &str) -> Rig {
    Rig::with(json!({"server": {"socket": "run/kv.sock", "record": record}}))
}

#[tokio::test]
async fn it_replays_with_the_same_reuse_and_shares_no_id_with_another_run() {
    let (rig, mut firsts) = (rig("trace.jsonl"), Vec::new());
    for run in 1..=2 {
        let (stop, stopped) = oneshot::channel::<()>();
        let server = rig.server(&Mock::new("unused")).await;
        let server = tokio::spawn(server.run(async { drop(stopped.await) }));
        let client = rig.connect().await;
        // Of the blocks of 512 tokens, the second prompt shares two, and the third and last none.
        for (salt, chunk_tokens, same, len) in
            [("a", 256, 0, 1800), ("a", 256, 1300, 2048), ("b", 1024, 0, 2048), ("a", 256, 0, 300)]
        {
            let tokens: Vec<_> = (0..len).map(|at| u32::from(same > 0 && at >= same)).collect();
            let namespace = Namespace::builder("m").salt(salt).chunk_tokens(chunk_tokens);
            client.lookup(&namespace.build().unwrap().chain(&tokens).unwrap()).await;
        }
        drop(stop);
        server.await.unwrap().unwrap();

        let report: Value =
            serde_json::from_str(&rig.run("kvrack replay trace.jsonl -c kv.yaml --json", 0))
                .unwrap();
        assert_eq!(
            [&report["requests"], &report["chunks"], &report["hit_chunks"]],
            [4 * run, 11 * run, 2 * run]
        );
        let text = fs::read_to_string(rig.path("trace.jsonl")).unwrap();
        let first: Value = serde_json::from_str(text.lines().nth(4 * (run - 1)).unwrap()).unwrap();
        let keys: Vec<_> = first.as_object().unwrap().keys().collect();
        assert_eq!(keys, ["timestamp", "input_length", "output_length", "hash_ids"]);
        firsts.push(first["hash_ids"][0].as_u64().unwrap());
    }
    assert_ne!(firsts[0], firsts[1]);
    assert_eq!(fs::metadata(rig.path("trace.jsonl")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_file_that_cannot_be_written_stops_the_start() {
    let said = rig("absent/trace.jsonl").run("kvrack serve --config kv.yaml", 2);
    assert!(said.contains("server.record: ") && said.contains("name a file"), "{said}");
}
