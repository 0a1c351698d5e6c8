//! The pages of a prefix cache, which have a format of their own inside a record.

use kvrack::{
    Manager,
    radix::{Dtype, Geometry, PrefixCache},
};
use serde_json::Value;

use crate::{
    prompt::{namespace, tokens},
    release::{number, text},
};

async fn open(manager: &Manager, pages: &Value) -> PrefixCache {
    let [layers, kv_heads, head_dim, page_tokens] =
        ["layers", "kv_heads", "head_dim", "page_tokens"].map(|key| number(&pages[key]));
    let geometry = Geometry::new(layers, kv_heads, head_dim, Dtype::F32, page_tokens);
    PrefixCache::open(manager, namespace(&pages["namespace"]), geometry).await.unwrap()
}

/// The digits of each number say where it belongs. `kind` is 0 for a key, and 1 for a value.
fn row(place: [usize; 4], head_dim: usize) -> impl Iterator<Item = f32> {
    let [layer, kind, token, head] = place;
    (0..head_dim)
        .map(move |dim| (10_000 * layer + 1000 * kind + 100 * token + 10 * head + dim) as f32)
}

pub(crate) async fn publish(manager: &Manager, pages: &Value) {
    let (cache, tokens) = (open(manager, pages).await, tokens(&pages["tokens"]));
    let Geometry { layers, kv_heads, head_dim, .. } = cache.geometry();
    let mut sequence = cache.sequence(text(&pages["salt"]), &[]).await.unwrap();
    sequence.extend(&tokens).unwrap();
    for layer in 0..layers {
        let [keys, values] = [0, 1].map(|kind| {
            let rows = 0..tokens.len() * kv_heads;
            let row = |at| row([layer, kind, at / kv_heads, at % kv_heads], head_dim);
            rows.flat_map(row).collect::<Vec<_>>()
        });
        sequence.write(layer, &keys, &values).unwrap();
    }
    assert_eq!(sequence.publish(tokens.len()).await, Ok(tokens.len()));
}

/// A tier that `lends` can be listed, so it also serves a prompt that ends inside the last page.
pub(crate) async fn assert_held(manager: &Manager, pages: &Value, lends: bool) {
    let (cache, tokens) = (open(manager, pages).await, tokens(&pages["tokens"]));
    let Geometry { layers, kv_heads, head_dim, .. } = cache.geometry();
    for len in tokens.len() - usize::from(lends)..=tokens.len() {
        let sequence = cache.sequence(text(&pages["salt"]), &tokens[..len]).await.unwrap();
        assert_eq!(sequence.reused(), len);
        for layer in 0..layers {
            let (pages, table) = sequence.pages(layer).unwrap();
            for (token, address) in table.iter().enumerate() {
                let page = pages[address.page()];
                for (kind, bytes) in [page.keys, page.values].into_iter().enumerate() {
                    for (head, rows) in bytes.chunks(bytes.len() / kv_heads).enumerate() {
                        let expected = row([layer, kind, token, head], head_dim);
                        let expected: Vec<_> = expected.flat_map(f32::to_le_bytes).collect();
                        assert_eq!(rows.chunks(4 * head_dim).nth(address.row()), Some(&*expected));
                    }
                }
            }
        }
    }
}
