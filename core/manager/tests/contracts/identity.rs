//! Tenants and models never share a key.

use std::collections::HashSet;

use kvrack_manager::{Namespace, NamespaceBuilder};

use crate::{
    rig::*,
    shared::{fleet, store},
};

fn base(model: &str) -> NamespaceBuilder {
    Namespace::builder(model).revision("r").dtype("bf16").salt("s").chunk_tokens(2)
}

#[tokio::test(start_paused = true)]
async fn changing_any_one_field_misses_in_every_tier() {
    let others = [
        base("n"),
        base("m").revision("r2"),
        base("m").dtype("f16"),
        base("m").layout("l"),
        base("m").adapter("l"),
        base("m").salt(""),
        base("m").salt("s\0"),
        base("m").chunk_tokens(1),
        base("m").field("tp", "2"),
        base("m").salt("").field("salt", "s"),
        base("mr").revision(""),
        base("m").group(None, 2),
        base("m").group(Some(1), 1),
        base("m").group(None, 1).group(None, 1),
    ];
    let chains = |builder: NamespaceBuilder| {
        let namespace = builder.build().unwrap();
        let hashes = namespace.chain_of_hashes([[0_u8; 8]]).unwrap();
        [namespace.chain(&[0, 0]).unwrap(), hashes, namespace.opaque([[0_u8; 8]]).unwrap()]
    };
    let all: Vec<_> = others.into_iter().chain([base("m")]).flat_map(chains).collect();
    assert_eq!(all.iter().map(|chain| chain.keys()[0]).collect::<HashSet<_>>().len(), all.len());

    let (others, stored) = all.split_at(all.len() - 3);
    for (rig, tier) in [(Rig::new(), cpu(MIB)), (Rig::new(), slow(MIB)), (fleet(), store())] {
        let manager = rig.open(&[tier]).await;
        for chain in stored {
            assert_eq!((put(&manager, chain, 9).await, get(&manager, chain, 9).await), (1, 1));
        }
        manager.flush().await.unwrap();
        for chain in others {
            assert_eq!(manager.claim(chain, 0..1).await.chunks(), 0);
            assert_eq!(hits(&manager, chain).await, 0);
        }
    }
}

#[test]
fn every_bit_of_a_token_and_of_a_hash_counts_for_all_later_keys() {
    let namespace = base("m").build().unwrap();
    let by_token = (0..32).map(|bit| namespace.chain(&[1 << bit, 0, 7, 7]).unwrap());
    let by_hash = (0..128)
        .map(|bit| namespace.chain_of_hashes([(1_u128 << bit).to_le_bytes(), [7; 16]]).unwrap());
    assert_eq!(
        by_token.chain(by_hash).map(|chain| chain.keys()[1]).collect::<HashSet<_>>().len(),
        160
    );
    let second = |first| namespace.opaque([first, "b"]).unwrap().keys()[1];
    assert_eq!(second("a"), second("c"));
}

#[test]
fn limits_are_named() {
    let refusal = |builder: NamespaceBuilder| builder.build().unwrap_err().to_string();
    assert!(base("m").salt([0; 65536]).build().is_ok());
    assert_eq!(
        refusal(base("m").salt([0; 65537])),
        "salt has 65537 bytes, over the limit of 64 KiB"
    );
    assert!(refusal(base("m").chunk_tokens(0)).starts_with("chunk_tokens is 0"));
    assert!(refusal(base("")).contains("name is empty"));
    let error = base("m").build().unwrap().chain(&vec![0; (16 << 20) + 1]).unwrap_err();
    assert!(error.to_string().contains("limit of 16777216 tokens"));
}
