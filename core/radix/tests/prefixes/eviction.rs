//! What keeps a page cached, and what it costs when many have gone.

use std::time::Duration;

use kvrack_manager::Scope;
use serde_json::json;

use crate::rig::*;

#[tokio::test]
async fn a_page_that_matches_in_part_counts_as_used() {
    for policy in ["lru", "lfu"] {
        let mut rig = Rig::new(4, 4);
        rig.tier["eviction"] = json!(policy);
        let (manager, cache) = rig.open().await;
        serve(&cache, &prompt(8)).await;
        for first in 0..8 {
            assert_eq!(matched(&cache, &prompt(6)).await, 6, "{policy}, after {first}");
            serve(&cache, &[first; 4]).await;
            manager.flush().await.unwrap();
        }
        assert_eq!(manager.status().await.unwrap().tiers[0].evicted_chunks, 6);
    }
}

#[tokio::test]
async fn one_match_prunes_only_so_many_records_and_later_ones_go_on() {
    let (manager, cache) = Rig::new(4, 128).open().await;
    for second in 0..100 {
        serve(&cache, &[1, second]).await;
    }
    manager.clear(Scope::All).await.unwrap();
    for left in [68, 36, 4, 0] {
        assert_eq!((matched(&cache, &[1]).await, cache.records()), (0, left));
    }
}

#[tokio::test(start_paused = true)]
async fn a_sequence_keeps_its_pages_cached_for_as_long_as_it_lives() {
    let (manager, cache) = Rig::new(4, 4).open().await;
    serve(&cache, &prompt(12)).await;
    let sequence = find(&cache, SALT, &prompt(10)).await;
    for first in 0..20 {
        tokio::time::advance(Duration::from_secs(10)).await;
        let mut other = find(&cache, SALT, &[]).await;
        compute(cache.geometry(), &mut other, SALT, &[first; 16]);
        assert_eq!(other.publish(16).await, Ok(4), "after {first}");
        manager.flush().await.unwrap();
    }
    assert_eq!(matched(&cache, &prompt(12)).await, 12);
    drop(sequence);
    assert_eq!(manager.status().await.unwrap().leases, 0);
    serve(&cache, &[99; 16]).await;
}
