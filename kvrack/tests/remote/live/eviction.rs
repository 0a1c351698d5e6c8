//! A store that evicts by itself keeps what hosts use, also if they hit it only in their own RAM.

use std::time::Duration;

use kvrack_test_servers::Valkey;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::PATIENCE;
use crate::{
    host::{host, open},
    rig::{get, prompt, put},
};

const LEN: usize = 128 << 10;
const POLL: Duration = Duration::from_millis(50);

/// The names that hold a chunk.
fn chunks(server: &Valkey) -> Vec<String> {
    let is_chunk = |name: &String| server.on_node::<usize>(0, &format!("STRLEN {name}")) >= LEN;
    server.names().into_iter().filter(is_chunk).collect()
}

fn idle_seconds<'a>(server: &'a Valkey, names: &'a [String]) -> impl Iterator<Item = u64> {
    names.iter().map(|name| server.on_node(0, &format!("OBJECT IDLETIME {name}")))
}

fn statistic(server: &Valkey, name: &str) -> usize {
    let info: String = server.on_node(0, "INFO");
    let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn under_allkeys_lru_a_prefix_that_hits_in_ram_outlasts_newer_chunks() {
    a_hot_prefix_stays("0s").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_expiry_does_not_make_renewals_too_rare_for_allkeys_lru() {
    a_hot_prefix_stays("12h").await;
}

async fn a_hot_prefix_stays(expiry: &str) {
    let server = Valkey::start();
    // With this many samples, the server's LRU is close to exact.
    server.on_each::<()>("CONFIG SET maxmemory-policy allkeys-lru maxmemory-samples 64");
    let mut tier = json!({"type": "valkey", "options": server.options()});
    tier["options"]["expiry"] = expiry.into();
    let hosts = [host(tier.clone()), host(tier)];
    let (manager, hot) = (open(&hosts[0]).await, prompt("hot", 4));
    put(&manager, &hot, LEN).await;
    manager.flush().await.unwrap();
    let hot_names = chunks(&server);
    put(&manager, &prompt("cold", 48), LEN).await;
    manager.flush().await.unwrap();
    let mut cold_names = chunks(&server);
    cold_names.retain(|name| !hot_names.contains(name));

    let scenario = async {
        // The server's clock counts whole seconds.
        while idle_seconds(&server, &cold_names).min().unwrap()
            < idle_seconds(&server, &hot_names).max().unwrap() + 2
        {
            assert_eq!(get(&manager, &hot).await, 4);
            sleep(POLL).await;
        }
        let limit = statistic(&server, "used_memory") - 16 * LEN;
        server.on_each::<()>(&format!("CONFIG SET maxmemory {limit}"));
        while statistic(&server, "used_memory") > limit + 4 * LEN {
            sleep(POLL).await;
        }
    };
    timeout(PATIENCE, scenario).await.expect("hits in RAM should renew the records");
    server.on_each::<()>("CONFIG SET maxmemory 0");
    assert!(statistic(&server, "evicted_keys") > 0);
    assert_eq!(manager.status().await.unwrap().tiers[1].hit_chunks, 0);
    assert_eq!(get(&open(&hosts[1]).await, &hot).await, 4);
}
