//! The metrics count what happened, and the shipped dashboard and alerts fit them.

use std::{collections::BTreeMap, fs, net::SocketAddr};

use kvrack::{
    Chain, Namespace, Scope,
    mock::{Fault, Mock, Op},
};
use serde_json::json;

use crate::{
    http::{fetch, serve},
    rig::{CHUNK, Rig, get, put},
};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/monitoring");

/// Each series without its prefix, and without the label of the tier `far`.
async fn scrape(address: SocketAddr) -> BTreeMap<String, f64> {
    let text = fetch(address, "/metrics").await.body;
    let sample = |line: &str| {
        let (series, value) = line.strip_prefix("kvrack_")?.rsplit_once(' ')?;
        let series = series.replace("{tier=\"far\"}", "").replace("tier=\"far\",", "");
        Some((series, value.parse().unwrap()))
    };
    text.lines().filter_map(sample).collect()
}

async fn expect(address: SocketAddr, expected: &[(&str, usize)]) {
    let found = scrape(address).await;
    for (series, value) in expected {
        assert_eq!(found.get(*series), Some(&(*value as f64)), "{series}");
    }
}

/// With four tokens to a chunk, and three that fill none.
fn prompt(token: u32, chunks: usize) -> Chain {
    let namespace = Namespace::builder("a \"model\"\n").chunk_tokens(4).build().unwrap();
    namespace.chain(&vec![token; 4 * chunks + 3]).unwrap()
}

#[tokio::test]
async fn they_equal_what_a_known_workload_did() {
    let mock = Mock::new("far").persistent();
    let tiers = json!([{"type": "far", "capacity": "512KiB", "eviction": "lru"}]);
    let (rig, address) = serve(tiers, &mock).await;
    let (client, first, gate) = (rig.connect().await, prompt(1, 6), mock.gate(Op::Put));
    put(&client, &first, CHUNK).await;
    expect(address, &[("tier_queued_chunks", 6), ("tier_queued_bytes", 6 * CHUNK)]).await;
    gate.open();
    client.flush().await.unwrap();

    assert_eq!(get(&client, &prompt(1, 8)).await, 6);
    assert_eq!(get(&client, &prompt(2, 5)).await, 0);
    mock.damage(first.keys()[5]);
    assert_eq!(get(&client, &first).await, 5);
    rig.until(|report| report.status.leases == 0).await;
    put(&client, &prompt(2, 5), CHUNK).await;
    client.flush().await.unwrap();
    let counts = [
        ("looked_up_chunks_total", 8 + 5 + 6),
        ("looked_up_tokens_total", 4 * (8 + 5 + 6)),
        ("hit_chunks_total", 6 + 6),
        ("hit_tokens_total", 4 * (6 + 6)),
        ("stored_chunks_total", 6 + 5),
        ("model_bytes{model=\"a \\\"model\\\"\\n\"}", 8 * CHUNK),
        ("tenant_looked_up_tokens_total{tenant=\"(no salt)\"}", 4 * (8 + 5 + 6)),
        ("tenant_hit_tokens_total{tenant=\"(no salt)\"}", 4 * (6 + 6)),
        ("tenant_loaded_tokens_total{tenant=\"(no salt)\"}", 4 * (6 + 5)),
        ("tier_capacity_bytes", 8 * CHUNK),
        ("tier_used_bytes", 8 * CHUNK),
        ("tier_chunks", 8),
        ("tier_hit_chunks_total", 6 + 5),
        ("tier_hit_bytes_total", (6 + 5) * CHUNK),
        ("tier_written_chunks_total", 6 + 5),
        ("tier_written_bytes_total", (6 + 5) * CHUNK),
        ("tier_damaged_chunks_total", 1),
        ("tier_removed_chunks_total{reason=\"damaged\"}", 1),
        ("tier_removed_chunks_total{reason=\"evicted\"}", 5 + 5 - 8),
        ("tier_queued_chunks", 0),
        ("tier_state{state=\"ready\"}", 1),
    ];
    expect(address, &counts).await;

    client.clear(Scope::All).await.unwrap();
    mock.fail(Op::Put, Fault::Error);
    mock.fail(Op::Contains, Fault::Error);
    // Three failures bypass the tier, so the fourth chunk has nowhere to go.
    for token in 3..7 {
        put(&client, &prompt(token, 1), CHUNK).await;
        client.flush().await.unwrap_err();
    }
    let counts = [
        ("tier_removed_chunks_total{reason=\"cleared\"}", 8),
        ("tier_removed_chunks_total{reason=\"write_failed\"}", 3),
        ("tier_failed_writes_total", 3),
        ("dropped_chunks_total", 1),
        ("tier_state{state=\"ready\"}", 0),
        ("tier_state{state=\"bypassed\"}", 1),
    ];
    expect(address, &counts).await;
}

#[tokio::test]
async fn each_call_is_in_its_histogram() {
    let tiers = json!([{"type": "far", "options": {"latency": "2ms"}}]);
    let (rig, address) = serve(tiers, &Mock::new("far")).await;
    let client = rig.connect().await;
    for token in 0..3 {
        put(&client, &prompt(token, 1), CHUNK).await;
        client.flush().await.unwrap();
    }
    assert_eq!(get(&client, &prompt(0, 1)).await + get(&client, &prompt(1, 1)).await, 2);
    let found = scrape(address).await;
    for (way, calls) in [("write", 3.0), ("read", 2.0)] {
        let of = |series: &str| found[&format!("tier_{way}_seconds_{series}")];
        let buckets = ["0.001", "10", "+Inf"].map(|bound| of(&format!("bucket{{le=\"{bound}\"}}")));
        assert_eq!((buckets, of("count")), ([0.0, calls, calls], calls));
        assert!(of("sum") >= 0.002 * calls);
    }
}

const ODD_NAME: &str = "a \"quoted\" \\ {name}, é";

/// A tier whose name has to be escaped, and an audited one that is bypassed.
async fn serve_odd_tiers() -> (Rig, SocketAddr) {
    let (mock, cpu) =
        (Mock::new("far"), json!({"type": "cpu", "capacity": "8MiB", "name": ODD_NAME}));
    mock.fail(Op::Scan, Fault::Error);
    serve(json!([cpu, {"type": "far", "audit": "audit.jsonl"}]), &mock).await
}

#[tokio::test]
async fn a_bypassed_tier_counts_the_writes_that_wait_for_it_in_ram() {
    let (rig, address) = serve_odd_tiers().await;
    put(&rig.connect().await, &prompt(1, 3), CHUNK).await;
    expect(
        address,
        &[("tier_queued_chunks", 3), ("tier_dropped_writes_total", 0), ("dropped_chunks_total", 0)],
    )
    .await;
}

fn example(name: &str) -> String {
    fs::read_to_string(format!("{EXAMPLES}/{name}")).unwrap()
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("kvrack_"))
}

#[tokio::test]
async fn the_dashboard_and_the_alerts_use_only_those_that_exist_and_the_manual_has_all() {
    let (rig, address) = serve_odd_tiers().await;
    put(&rig.connect().await, &prompt(1, 1), CHUNK).await;
    let text = fetch(address, "/metrics").await.body;
    for file in ["dashboard.json", "alerts.yaml"] {
        let used = example(file);
        assert!(names(&used).count() > 5);
        for name in names(&used) {
            assert!(names(&text).any(|known| known == name), "{file}: {name}");
        }
    }
    let manual = example("../../docs/server.md");
    for name in text.lines().filter(|line| line.starts_with("# TYPE")).flat_map(names) {
        assert!(names(&manual).any(|known| known == name), "{name}");
    }
}

mod live {
    use std::time::Duration;

    use kvrack_test_servers::Prometheus;
    use serde_json::Value;

    use super::*;
    use crate::rig::eventually;

    async fn ask(prometheus: &Prometheus, path: &str) -> Value {
        let answer = fetch(prometheus.address, &format!("/api/v1/{path}")).await.body;
        let mut answer: Value = serde_json::from_str(&answer).unwrap();
        assert_eq!(answer["status"], "success", "{answer}");
        answer["data"].take()
    }

    async fn has_result(prometheus: &Prometheus, query: &str) -> bool {
        let query: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        ask(prometheus, &format!("query?query={query}")).await["result"] != json!([])
    }

    #[tokio::test]
    async fn prometheus_scrapes_them_and_has_data_for_the_alerts_and_each_panel() {
        let (rig, address) = serve_odd_tiers().await;
        let config = (example("prometheus.yaml").replace("127.0.0.1:9470", &address.to_string()))
            .replace("alerts.yaml", &json!(format!("{EXAMPLES}/alerts.yaml")).to_string())
            .replace("15s", "1s");
        let (prometheus, client) = (Prometheus::start(&config), rig.connect().await);

        let dashboard = example("dashboard.json").replace("$__rate_interval", "1m");
        let dashboard: Value = serde_json::from_str(&dashboard.replace("$instance", ".+")).unwrap();
        let panels = dashboard["panels"].as_array().unwrap();
        let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
        let name = format!("kvrack_tier_info{{tier={}, type='cpu'}}", json!(ODD_NAME));
        let others = [&*name, "ALERTS{alertname='KvrackTierBypassed', tier='far'}"];
        for query in targets.map(|target| target["expr"].as_str().unwrap()).chain(others) {
            println!("{query}");
            eventually(async || {
                put(&client, &prompt(1, 2), CHUNK).await;
                // It takes the chunks, and fails for the tier that is down.
                client.clear(Scope::All).await.unwrap_err();
                tokio::time::sleep(Duration::from_millis(50)).await;
                has_result(&prometheus, query).await.then_some(())
            })
            .await;
        }
        let rules = ask(&prometheus, "rules").await["groups"][0]["rules"].take();
        assert!(rules.as_array().unwrap().iter().all(|rule| rule["health"] != "err"), "{rules}");
    }
}
