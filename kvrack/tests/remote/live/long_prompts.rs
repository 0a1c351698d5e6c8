//! What a lookup of a long prompt on many ranks costs in S3.

use kvrack::Namespace;

use super::{outages::behind_proxy, server::until, store::Store};
use crate::{
    host::{host, open},
    rig::put,
};

/// It counts requests, since in a debug build the time is mostly the SDK's and MinIO's.
#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_of_128k_tokens_on_8_ranks_asks_for_under_a_sixth_of_its_records() {
    let (store, namespace) = (Store::minio(), Namespace::builder("m").group(None, 8).build());
    let whole = namespace.unwrap().chain(&vec![1; 128 << 10]).unwrap();
    let writer = open(&host(store.tier())).await;
    for rank in 0..8 {
        assert_eq!(put(&writer, &whole.part(0, rank).unwrap(), 32).await, 512);
        writer.flush().await.unwrap();
    }
    writer.close().await.unwrap();

    let (proxy, tier) = behind_proxy(&store);
    let reader = open(&host(tier)).await;
    proxy.reset_counts();
    until(async || reader.lookup(&whole).await.chunks() == 512).await;
    assert!(proxy.count("HEAD") < 4096 / 6, "{}", proxy.count("HEAD"));
}
