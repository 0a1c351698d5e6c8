//! A client cannot borrow in place, so it gets copies.

use kvrack::{
    Namespace,
    mock::Mock,
    radix::{Dtype, Geometry, PrefixCache},
};

use crate::rig::*;

#[tokio::test]
async fn a_clients_sequences_match_by_the_token_and_can_hold_more_than_the_pool() {
    let rig = Rig::new();
    rig.embed(&Mock::new("unused")).await;
    let (manager, geometry) = (rig.connect().await, Geometry::new(1, 1, 8192, Dtype::F32, 16));
    let cache = PrefixCache::open(&manager, Namespace::builder("model"), geometry).await.unwrap();
    let (tokens, rows) = (Vec::from_iter(0..40), vec![0.5; 40 * 8192]);
    let mut sequence = cache.sequence("", &[]).await.unwrap();
    sequence.extend(&tokens).unwrap();
    sequence.write(0, &rows, &rows).unwrap();
    assert_eq!(sequence.publish(40).await, Ok(40));

    // Each holds 2.5 MiB, and the pool has 16.
    let mut held = Vec::new();
    for _ in 0..8 {
        held.push(cache.sequence("", &tokens[..39]).await.unwrap());
    }
    for sequence in &held {
        let (pages, table) = sequence.pages(0).unwrap();
        assert_eq!(table.len(), 39);
        assert!(pages[2].values == 0.5_f32.to_le_bytes().repeat(8 * 8192));
    }
    let [one, other] = [0, 1].map(|at| held[at].pages(0).unwrap().0[0].keys.as_ptr());
    assert_ne!(one, other);
}
