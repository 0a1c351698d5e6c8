//! The fixed prompts that clients use, their records, and the right bytes of each.

use std::{collections::BTreeMap, sync::LazyLock};

use kvrack_backend::Key;
use kvrack_chunk::MARKS_KEY;
use kvrack_manager::{Chain, Namespace, Scope};

/// One rank of one chunk, as a position in [`Catalog::records`].
pub(crate) type RecordId = usize;
/// How many clears of its owner had begun when a payload's store began.
pub(crate) type Generation = u32;

/// A model, its ranks, and a tenant.
pub(crate) const OWNERS: [(&str, usize, &str); 4] =
    [("m", 1, "a"), ("m", 1, "b"), ("n", 2, "a"), ("o", 4, "b")];
pub(crate) const PROMPT_CHUNKS: usize = 6;
/// Prompts come in pairs that have this many chunks in common.
const COMMON_CHUNKS: usize = 3;
/// Two pages of the pool, where all others take one.
const LONGEST_CHUNK: usize = 4100;
/// By owner and pair of prompts.
const CHUNK_BYTES: [[usize; 2]; 4] = [[40, LONGEST_CHUNK], [700, 100], [300, 1100], [64, 520]];
/// The key under which the manager may probe a bypassed tier.
const PROBE_KEY: Key = Key::new([0; 32]);

pub(crate) static CATALOG: LazyLock<Catalog> = LazyLock::new(Catalog::new);

#[derive(Default)]
pub(crate) struct Catalog {
    pub(crate) prompts: Vec<Prompt>,
    pub(crate) records: Vec<Entry>,
    by_key: BTreeMap<u128, RecordId>,
}

pub(crate) struct Prompt {
    pub(crate) chain: Chain,
    /// One for each rank.
    pub(crate) parts: Vec<Part>,
}

pub(crate) struct Part {
    pub(crate) chain: Chain,
    pub(crate) records: Vec<RecordId>,
    pub(crate) owner: usize,
    pub(crate) chunk_bytes: usize,
}

pub(crate) struct Entry {
    pub(crate) key: Key,
    pub(crate) owner: usize,
    pub(crate) len: usize,
}

impl Catalog {
    fn new() -> Self {
        let mut catalog = Self::default();
        for (owner, (model, ranks, salt)) in OWNERS.into_iter().enumerate() {
            let namespace = Namespace::builder(model).salt(salt).chunk_tokens(1).group(None, ranks);
            let namespace = namespace.build().unwrap();
            for (pair, branch) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let token = |index| if index < COMMON_CHUNKS { pair } else { branch };
                let tokens: Vec<u32> = (0..PROMPT_CHUNKS).map(token).collect();
                let chain = namespace.chain(&tokens).unwrap();
                let chunk_bytes = CHUNK_BYTES[owner][pair as usize];
                let parts = (0..ranks).map(|rank| chain.part(0, rank).unwrap());
                let parts = parts.map(|part| catalog.add(part, owner, chunk_bytes)).collect();
                catalog.prompts.push(Prompt { chain, parts });
            }
        }
        catalog
    }

    fn add(&mut self, chain: Chain, owner: usize, chunk_bytes: usize) -> Part {
        let id_of = |key: &Key| {
            *self.by_key.entry(key_tail(key)).or_insert_with(|| {
                self.records.push(Entry { key: *key, owner, len: chunk_bytes });
                self.records.len() - 1
            })
        };
        let records = chain.keys().iter().map(id_of).collect();
        Part { chain, records, owner, chunk_bytes }
    }

    /// The record that a backend's key names. Only those of the probe and the marks name none.
    pub(crate) fn find(&self, key: &Key) -> Option<RecordId> {
        let record = self.by_key.get(&key_tail(key)).copied();
        let is_own = *key == PROBE_KEY || key_tail(key) == key_tail(&MARKS_KEY);
        assert!(record.is_some() || is_own, "a backend was given the unknown {key:?}");
        record
    }
}

/// A record's key in a shared store starts differently, and ends the same.
fn key_tail(key: &Key) -> u128 {
    u128::from_le_bytes(*key.as_bytes().last_chunk().unwrap())
}

pub(crate) fn owners_in(scope: &Scope) -> impl Iterator<Item = usize> {
    (0..OWNERS.len()).filter(move |owner| match scope {
        Scope::Model(model) => model == OWNERS[*owner].0,
        Scope::Tenant(salt) => salt == OWNERS[*owner].2.as_bytes(),
        _ => true,
    })
}

/// The generation, and then the key mixed with it, over and over.
pub(crate) fn payload(record: RecordId, generation: Generation) -> Vec<u8> {
    let Entry { key, len, .. } = &CATALOG.records[record];
    let mixed = key.as_bytes().map(|byte| byte ^ generation as u8);
    // A period that divides no page, so that a page in the wrong place shows.
    let mut bytes = mixed[1..].repeat(len.div_ceil(31));
    bytes.truncate(*len);
    bytes[..4].copy_from_slice(&generation.to_le_bytes());
    bytes
}

/// `None` if these are not the record's bytes in any generation.
pub(crate) fn generation_of(record: RecordId, bytes: &[u8]) -> Option<Generation> {
    let generation = Generation::from_le_bytes(*bytes.first_chunk()?);
    (bytes == payload(record, generation)).then_some(generation)
}
