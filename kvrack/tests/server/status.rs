//! What `kvrack status` shows after a known workload, and `kvrack replay` as a client.

use std::fs;

use kvrack::mock::{Fault, Mock, Op};
use serde_json::{Value, json};

use crate::rig::{CHUNK, Rig, prompt, put};

/// Its lines, with one space between columns.
fn status(rig: &Rig) -> String {
    let text = rig.run("kvrack status --config kv.yaml", 0);
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
}

#[test]
fn a_replay_reports_its_own_counts_and_the_status_all_of_them() {
    let rig = Rig::new();
    let request = json!({"timestamp": 0, "input_length": 2048, "hash_ids": [0, 1, 2, 3]});
    fs::write(rig.path("trace"), format!("{request}\n{request}\n")).unwrap();
    let replay = "kvrack replay trace --socket run/kv.sock --json";
    assert!(rig.run(replay, 1).contains("no server is running"));
    assert!(rig.run(&format!("{replay} --config kv.yaml"), 2).contains("cannot be used with"));

    let _server = rig.serve();
    for (hits, stored) in [(4, 4), (8, 0)] {
        let report: Value = serde_json::from_str(&rig.run(replay, 0)).unwrap();
        let tier = &report["tiers"][0];
        assert_eq!([&report["hit_chunks"], &tier["hit_chunks"]], [hits; 2]);
        assert_eq!([&report["stored_chunks"], &tier["written_chunks"]], [stored; 2]);
    }
    let text = status(&rig);
    for line in [
        "loaded 6,144 tokens, 75.0% of the 8,192 looked up\n",
        "kvrack-replay 256 KiB 8,192 75.0% 6,144\n",
        "(no salt) 256 KiB 8,192 75.0% 6,144\n",
        "traffic 768 KiB loaded, 256 KiB written\n",
        "cpu cpu ready 4 256 KiB 8 MiB 3.1% 12 0 0 B ",
    ] {
        assert!(text.contains(line), "{line}: {text}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_leaves_out_the_calls_and_removals_from_before_it() {
    let rig = Rig::with(json!({"tiers": [{"type": "far", "capacity": "8MiB"}]}));
    rig.embed(&Mock::new("far")).await;
    rig.until(|it| it.status.tiers[0].state == kvrack::TierState::Ready).await;
    let client = rig.connect().await;
    put(&client, &prompt("m", 1), CHUNK).await;
    rig.until(|it| it.status.tiers[0].write_latency.count == 1).await;
    client.clear(kvrack::Scope::All).await.unwrap();
    rig.until(|it| it.status.tiers[0].removed.get("cleared") == Some(&1)).await;

    let too_short = json!({"timestamp": 0, "input_length": 1, "hash_ids": [0]});
    fs::write(rig.path("trace"), too_short.to_string()).unwrap();
    let report = rig.run("kvrack replay trace --socket run/kv.sock --json", 0);
    let tier = &serde_json::from_str::<Value>(&report).unwrap()["tiers"][0];
    assert_eq!([&tier["removed"]["cleared"], &tier["write_latency"]["count"]], [0; 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_lists_errors_and_models_with_nothing_for_a_terminal_to_obey() {
    let mock = Mock::new("flaky");
    let rig = Rig::with(json!({"tiers": [{"type": "flaky", "capacity": "8MiB"}]}));
    rig.embed(&mock).await;
    rig.until(|it| it.status.tiers[0].state == kvrack::TierState::Ready).await;
    mock.fail(Op::Put, Fault::Error);
    let client = rig.connect().await;
    let odd = prompt("a\u{1b}[2J\nb\u{202e}", 1);
    client.lookup(&odd).await;
    put(&client, &odd, CHUNK).await;
    let report = rig.until(|it| !it.status.recent_errors.is_empty()).await;

    let text = status(&rig);
    assert!(text.contains("\na\\u{1b}[2J\\nb\\u{202e} 0 B 1 "), "{text}");
    assert!(!text.contains(['\u{1b}', '\u{202e}']));
    let json = rig.run("kvrack status --config kv.yaml --json", 0);
    assert!(json.contains(r#""a\u001b[2J\nb\u202e""#), "{json}");
    let error = format!(" ago flaky 1 {}\n", report.status.recent_errors[0].message);
    assert!(text.contains(&error) && !text.contains("last error"), "{text}");
}
