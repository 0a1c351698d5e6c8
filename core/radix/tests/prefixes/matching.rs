//! Which prefix a prompt gets.

use kvrack_backend::ErrorKind;
use kvrack_manager::{Namespace, Wait, service};
use kvrack_radix::{Dtype, Geometry, PrefixCache};
use serde_json::json;

use crate::rig::*;

#[tokio::test]
async fn a_match_that_ends_inside_an_edge_does_not_go_on_in_its_child() {
    for page_tokens in [1, 2, 3, 4, 256] {
        let (_manager, cache) = Rig::new(page_tokens, 64).open().await;
        serve(&cache, &[1, 2, 3]).await;
        serve(&cache, &[1, 2, 3, 4]).await;
        assert_eq!(matched(&cache, &[1, 2, 4]).await, 2);
        assert_eq!(matched(&cache, &[1, 2, 3, 4, 5]).await, 4);
        assert_eq!(matched(&cache, &[4]).await, 0);
    }
}

#[tokio::test]
async fn another_salt_model_or_geometry_shares_nothing() {
    let rig = Rig::new(4, 64);
    let (manager, cache) = rig.open().await;
    serve(&cache, &prompt(6)).await;
    assert_eq!(find(&cache, "another", &prompt(5)).await.len(), 0);
    // Each of these has pages of the very same length.
    for (model, geometry, reused) in [
        ("model", rig.geometry, 5),
        ("another", rig.geometry, 0),
        ("model", Geometry::new(2, 2, 3, Dtype::F16, 4), 0),
        ("model", Geometry::new(2, 3, 2, Dtype::Bf16, 4), 0),
        ("model", Geometry::new(2, 2, 3, Dtype::Bf16, 8), 0),
    ] {
        let other = PrefixCache::open(&manager, Namespace::builder(model), geometry).await.unwrap();
        assert_eq!(other.sequence(SALT, &prompt(5)).await.unwrap().len(), reused, "{geometry:?}");
    }
}

#[tokio::test]
async fn a_lost_or_damaged_record_is_pruned_and_the_next_best_is_taken() {
    let rig = Rig::new(8, 64);
    let (manager, cache) = rig.open().await;
    let prompts = [&[1, 2, 3, 4, 5][..], &[1, 2, 3, 9], &[1, 2]];
    for prompt in prompts.iter().rev() {
        serve(&cache, prompt).await;
    }
    manager.close().await.unwrap();
    let (_manager, cache) = rig.open().await;
    assert_eq!((matched(&cache, &[7]).await, cache.records()), (0, 3));
    assert!(rig.mock.damage(rig.keys(SALT, prompts[0])[0]));
    assert_eq!((matched(&cache, &[1, 2, 3, 4]).await, cache.records()), (3, 2));
    assert!(rig.mock.delete(rig.keys(SALT, prompts[1])[0]));
    assert_eq!((matched(&cache, &[1, 2, 3, 4]).await, cache.records()), (2, 1));
}

#[tokio::test]
async fn a_sound_record_that_carries_other_tokens_than_its_key_is_not_used() {
    let rig = Rig::new(4, 64);
    let (manager, cache) = rig.open().await;
    let namespace = Namespace::builder("model").salt(SALT).chunk_tokens(4);
    let namespace = namespace.field("pages", "format 1, 2 x 2 x 3 bf16").build().unwrap();
    // Of a page's length but with zeros for tokens, and of no page's length.
    for (tokens, len) in [([1, 2, 3, 4], 64 + 4 * 48), ([0; 4], 100)] {
        let chain = namespace.chain(&tokens).unwrap();
        assert_eq!(manager.put(&chain, &[vec![0; len]], Wait::ForRoom).await, Ok(1));
        assert!(service::of(&manager).holds(&rig.keys(SALT, &tokens)[0]));
        assert_eq!(matched(&cache, &tokens).await, 0);
    }
    assert_eq!(matched(&cache, &[0, 0, 0]).await, 0);
}

#[tokio::test]
async fn the_tree_stays_bounded_while_the_manager_evicts() {
    let (_manager, cache) = Rig::new(2, 16).open().await;
    for first in 0..400 {
        serve(&cache, &[first, 1, 2, 3, 4, 5, 6]).await;
        assert!(cache.records() <= 1024);
        assert_eq!(matched(&cache, &[first, 1, 2, 3, 4]).await, 5);
    }
}

#[tokio::test]
async fn a_tier_that_does_not_lend_matches_by_the_token_and_after_a_restart_by_the_page() {
    let mut rig = Rig::new(4, 64);
    rig.tier["options"] = json!({});
    let (manager, cache) = rig.open().await;
    serve(&cache, &prompt(11)).await;
    assert_eq!(matched(&cache, &prompt(10)).await, 10);
    manager.close().await.unwrap();
    let (_manager, cache) = rig.open().await;
    assert_eq!(matched(&cache, &prompt(10)).await, 8);
    assert_eq!(matched(&cache, &prompt(11)).await, 11);
}

#[tokio::test]
async fn a_geometry_that_cannot_work_is_refused_at_once() {
    let (manager, _) = Rig::new(4, 64).open().await;
    for (layers, page_tokens, problem) in [
        (1, 0, "give 1 to 256"),
        (1, 257, "give 1 to 256"),
        (0, 4, "are empty"),
        (usize::MAX, 4, "limit of 1 GiB"),
        (1024, 256, "fits no tier"),
    ] {
        let geometry = Geometry::new(layers, 1, 1, Dtype::F32, page_tokens);
        let error =
            PrefixCache::open(&manager, Namespace::builder("m"), geometry).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(problem), "{error}");
    }
}
