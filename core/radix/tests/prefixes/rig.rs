//! A cache over a mock that lends, and the one oracle: a row is a function of the tokens up to it.

use std::hash::{DefaultHasher, Hash, Hasher};

use kvrack_backend::Key;
use kvrack_manager::{Config, Manager, Namespace, service::with_tail};
use kvrack_mock::Mock;
use kvrack_radix::{Dtype, Geometry, PrefixCache, Sequence};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const SALT: &str = "tenant";

/// What outlives a manager.
pub(crate) struct Rig {
    pub(crate) mock: Mock,
    pub(crate) folder: TempDir,
    pub(crate) geometry: Geometry,
    pub(crate) tier: Value,
}

impl Rig {
    /// With room for this many full `records` of up to 16 tokens.
    pub(crate) fn new(page_tokens: usize, records: usize) -> Self {
        let capacity = format!("{} B", records * (64 + 48 * page_tokens));
        Self {
            mock: Mock::new("lender").persistent(),
            folder: tempfile::tempdir().unwrap(),
            geometry: Geometry::new(2, 2, 3, Dtype::Bf16, page_tokens),
            tier: json!({"type": "lender", "capacity": capacity, "options": {"lends": true}}),
        }
    }

    pub(crate) async fn open(&self) -> (Manager, PrefixCache) {
        let (state, pool) = (self.folder.path().join("state"), json!({"staging": "4MiB"}));
        let config = json!({"state_dir": state, "pool": pool, "tiers": [self.tier]});
        let builder = Manager::builder(Config::from_value(config).unwrap());
        let builder = builder.backend(self.mock.clone()).backend(kvrack_mmap::MmapFactory);
        let manager = builder.open().await.unwrap();
        let cache = PrefixCache::open(&manager, Namespace::builder("model"), self.geometry).await;
        (manager, cache.unwrap())
    }

    /// The keys of a prompt's records. The namespace is spelt out, since stored pages depend on it.
    pub(crate) fn keys(&self, salt: &str, tokens: &[u32]) -> Vec<Key> {
        let size = self.geometry.page_tokens;
        let namespace = Namespace::builder("model").salt(salt).chunk_tokens(size);
        let namespace = namespace.field("pages", "format 1, 2 x 2 x 3 bf16").build().unwrap();
        let full = namespace.chain(tokens).unwrap();
        with_tail(&full, full.len(), &tokens[full.len() * size..]).keys().to_vec()
    }
}

/// The keys (`half` 0) or the values (1) of all `tokens` in a layer, as `[token][kv_head][dim]`.
pub(crate) fn rows(
    geometry: Geometry,
    salt: &str,
    tokens: &[u32],
    layer: usize,
    half: u8,
) -> Vec<f32> {
    let (mut history, mut rows) = (DefaultHasher::new(), Vec::new());
    (salt, layer, half).hash(&mut history);
    for token in tokens {
        token.hash(&mut history);
        let mut random = fastrand::Rng::with_seed(history.finish());
        rows.extend((0..geometry.kv_heads * geometry.head_dim).map(|_| random.f32() - 0.5));
    }
    rows
}

/// Extends a sequence to all of `tokens`, as a model would.
pub(crate) fn compute(geometry: Geometry, sequence: &mut Sequence, salt: &str, tokens: &[u32]) {
    let known = sequence.len() * geometry.kv_heads * geometry.head_dim;
    sequence.extend(&tokens[sequence.len()..]).unwrap();
    for layer in 0..geometry.layers {
        let [keys, values] = [0, 1].map(|half| rows(geometry, salt, tokens, layer, half));
        sequence.write(layer, &keys[known..], &values[known..]).unwrap();
    }
}

/// Every address of a sequence leads to the right bytes.
pub(crate) fn check(geometry: Geometry, sequence: &Sequence, salt: &str) {
    let Geometry { layers, kv_heads, head_dim, dtype, .. } = geometry;
    let row_bytes = head_dim * dtype.size();
    for (layer, half) in (0..layers).flat_map(|layer| [(layer, 0), (layer, 1)]) {
        let numbers = rows(geometry, salt, sequence.tokens(), layer, half);
        let mut expected = vec![0; numbers.len() * dtype.size()];
        dtype.encode(&numbers, &mut expected).unwrap();
        let ((pages, table), mut found) = (sequence.pages(layer).unwrap(), Vec::<u8>::new());
        for address in table {
            let page = pages[address.page()];
            let bytes = if half == 0 { page.keys } else { page.values };
            for head in bytes.chunks(bytes.len() / kv_heads) {
                found.extend(&head[address.row() * row_bytes..][..row_bytes]);
            }
        }
        assert!(found == expected, "layer {layer} of {sequence:?}");
    }
}

/// The cached prefix of `tokens`, checked.
pub(crate) async fn find(cache: &PrefixCache, salt: &str, tokens: &[u32]) -> Sequence {
    let sequence = cache.sequence(salt, tokens).await.unwrap();
    assert_eq!(sequence.tokens(), &tokens[..sequence.reused()]);
    check(cache.geometry(), &sequence, salt);
    sequence
}

pub(crate) async fn matched(cache: &PrefixCache, tokens: &[u32]) -> usize {
    find(cache, SALT, tokens).await.len()
}

/// Computes what is not cached of `tokens`, and publishes them all.
pub(crate) async fn serve(cache: &PrefixCache, tokens: &[u32]) {
    let mut sequence = find(cache, SALT, tokens).await;
    compute(cache.geometry(), &mut sequence, SALT, tokens);
    assert_eq!(sequence.publish(tokens.len()).await, Ok(tokens.len()));
}

pub(crate) fn prompt(tokens: u32) -> Vec<u32> {
    (1000..1000 + tokens).collect()
}
