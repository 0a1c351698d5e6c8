//! From a request's tokens, and what stands in for tokens, to the keys of its chunks.
//!
//! An engine's own block hashes are not used: they may differ from one process to the next.

use std::{ops::Range, time::Duration};

use kvrack_backend::{Key, Result};
use kvrack_chunk::{Chain, Namespace, Owner, chain_of_keys, key_of_hash};
use kvrack_manager::service::Fields;
use sha2::{Digest, Sha256};

use super::hints::Hint;

/// What decides a request's KV, beside the engine's namespace, and what it may do with the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// Its tokens so far.
    pub tokens: Vec<u32>,
    /// Its tenant's salt, or nothing.
    pub salt: Vec<u8>,
    /// What tells its LoRA adapter's content from any other's, or nothing.
    pub adapter: String,
    /// Its images, embeddings and the like.
    pub inputs: Vec<Input>,
    /// Whether it may be served from the cache.
    pub load: bool,
    /// Whether its KV may be stored.
    pub store: bool,
    /// Set if one engine computes its prompt, and another its reply.
    pub handover: Option<Handover>,
    /// What it asks to be done with its chunks.
    pub hint: Option<Hint>,
}

/// A request's part in the handover of its prompt's KV, from a prefiller to a decoder.
#[derive(Clone, Debug)]
pub struct Handover {
    /// Which of the two this engine is.
    pub role: Role,
    /// What [`Geometry::handover_tokens`](super::Geometry::handover_tokens) gives for the prompt.
    pub tokens: usize,
    /// For a prompt that is not to be stored: random bytes that the prefiller tells the decoder.
    /// Its KV then stays in the prefiller's RAM, under keys of its own, and expires.
    pub nonce: Option<Vec<u8>>,
}

/// An engine's side of a [`Handover`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It saves the prompt.
    Prefiller,
    /// It waits for the prompt, and after this long takes an ordinary hit instead.
    Decoder(Duration),
}

impl Prompt {
    /// Plain text that is loaded and stored.
    pub fn new(tokens: Vec<u32>) -> Self {
        let (salt, adapter, inputs) = Default::default();
        Self { tokens, salt, adapter, inputs, load: true, store: true, handover: None, hint: None }
    }
}

/// A run of placeholder tokens, and what they stand for.
#[derive(Clone, Debug)]
pub struct Input {
    /// The positions of the placeholders.
    pub tokens: Range<usize>,
    /// A hash of the content. Without one, no chunk from here on is loaded or stored.
    pub content: Option<Vec<u8>>,
}

/// The keys of a prompt of plain text, made as the users of this namespace make them: as an engine
/// does if it has the fields of a [`Geometry`](super::Geometry), and else from the tokens alone.
pub fn chain_of_text(namespace: &Namespace, tokens: &[u32]) -> Result<Chain> {
    let fields = namespace.fields();
    if !has_geometry(fields) {
        return namespace.chain(tokens);
    }
    let lookahead = fields.get("field.lookahead").and_then(|it| it.parse::<u16>().ok());
    let mut sequence =
        Sequence::new(vec![namespace.clone()], lookahead.unwrap_or(0).into(), Vec::new());
    sequence.extend(tokens);
    chain_of_keys(namespace, 0, &sequence.keys[0].1)
}

/// Whether [`chain_of_text`] gives the keys of this namespace. The adapters for other engines than
/// those with a geometry store chunks under names that the engine makes.
pub fn is_keyed_by_tokens(fields: &Fields) -> bool {
    has_geometry(fields) || !fields.contains_key("field.engine")
}

fn has_geometry(fields: &Fields) -> bool {
    ["field.blocks", "field.parallel"].iter().all(|name| fields.contains_key(*name))
}

/// A key for each full chunk of a sequence that grows, in the namespace of each host.
pub(super) struct Sequence {
    keys: Vec<(Namespace, Vec<Key>)>,
    chunk_tokens: usize,
    lookahead: usize,
    inputs: Vec<Input>,
    /// How many chunks have keys.
    hashed: usize,
    /// The tokens after the last hashed chunk.
    rest: Vec<u32>,
    is_handover: bool,
}

impl Sequence {
    /// All of the `namespaces` have the same size of chunk.
    pub(super) fn new(namespaces: Vec<Namespace>, lookahead: usize, inputs: Vec<Input>) -> Self {
        let chunk_tokens = namespaces.first().map_or(1, Namespace::chunk_tokens);
        let keys = namespaces.into_iter().map(|namespace| (namespace, Vec::new())).collect();
        Self {
            keys,
            chunk_tokens,
            lookahead,
            inputs,
            hashed: 0,
            rest: Vec::new(),
            is_handover: false,
        }
    }

    /// What is stored under its chains stays in RAM for a decoder.
    pub(super) fn for_handover(self) -> Self {
        Self { is_handover: true, ..self }
    }

    /// Whose its chunks are. An engine none of whose hosts stores anything has none.
    pub(super) fn owner(&self) -> Option<Owner> {
        self.keys.first().map(|(namespace, _)| namespace.owner)
    }

    pub(super) fn tokens(&self) -> usize {
        self.hashed * self.chunk_tokens + self.rest.len()
    }

    /// How many chunks may ever have a key.
    pub(super) fn limit(&self) -> usize {
        let unknown = self.inputs.iter().filter(|input| input.content.is_none());
        let first = unknown.map(|input| input.tokens.start).min().unwrap_or(usize::MAX);
        first.saturating_sub(self.lookahead) / self.chunk_tokens
    }

    /// How many chunks have one now.
    pub(super) fn chunks(&self) -> usize {
        self.hashed.min(self.limit())
    }

    pub(super) fn extend(&mut self, tokens: &[u32]) {
        self.rest.extend(tokens);
        let (each, mut start) = (self.chunk_tokens, 0);
        while let Some(window) = self.rest.get(start..start + each + self.lookahead) {
            self.push(&self.hash(self.hashed * each, window));
            start += each;
        }
        self.rest.drain(..start);
        self.rest.shrink_to(2 * each);
    }

    /// Adds the keys of a tail of so many `chunks`, whose KV ends after `end` tokens. They cover all
    /// tokens after the last full chunk, and `more`. The sequence cannot grow after this.
    pub(super) fn end_with_tail(&mut self, more: &[u32], end: usize, chunks: usize) {
        self.rest.extend(more);
        let mut digest = Sha256::new_with_prefix("the tail of a handover");
        digest.update([end, self.rest.len()].map(|it| (it as u64).to_le_bytes()).as_flattened());
        digest.update(self.hash(self.hashed * self.chunk_tokens, &self.rest));
        let hash = digest.finalize().into();
        (0..chunks).for_each(|_| self.push(&hash));
    }

    fn push(&mut self, hash: &[u8; 32]) {
        for (namespace, keys) in &mut self.keys {
            keys.push(key_of_hash(namespace, keys.last().copied(), hash));
        }
        self.hashed += 1;
    }

    /// For each host, the keys of as many of `chunks` as have one.
    pub(super) fn chains(&self, chunks: Range<usize>) -> Result<Vec<Chain>> {
        let chain = |(namespace, keys): &(Namespace, Vec<Key>)| {
            let keys = keys.get(chunks.start..chunks.end.min(self.hashed));
            let chain = chain_of_keys(namespace, chunks.start, keys.unwrap_or_default())?;
            Ok(if self.is_handover { chain.for_handover() } else { chain })
        };
        self.keys.iter().map(chain).collect()
    }

    /// Part of every key, so any change to it turns all stored chunks into misses.
    fn hash(&self, start: usize, window: &[u32]) -> [u8; 32] {
        let mut digest = Sha256::new_with_prefix(bytemuck::cast_slice::<_, u8>(window));
        for Input { tokens, content } in &self.inputs {
            if tokens.start < start + window.len() && start < tokens.end {
                let content = content.as_deref().unwrap_or_default();
                for number in [tokens.start, tokens.end, content.len()] {
                    digest.update((number as u64).to_le_bytes());
                }
                digest.update(content);
            }
        }
        digest.finalize().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_are_made_one_by_one_are_those_of_the_whole_chain() {
        let namespace = Namespace::builder("m").chunk_tokens(2).build().unwrap();
        let mut sequence = Sequence::new(vec![namespace.clone()], 0, Vec::new());
        [&[1, 2, 3][..], &[4], &[5, 6, 7]].iter().for_each(|tokens| sequence.extend(tokens));
        let hashes = [[1, 2], [3, 4], [5, 6]].map(|tokens| sequence.hash(0, &tokens));
        let whole = namespace.chain_of_hashes(hashes).unwrap();
        assert_eq!(sequence.chains(0..9).unwrap()[0].keys(), whole.keys());
        assert_eq!(sequence.chains(1..3).unwrap()[0].keys(), &whole.keys()[1..]);
    }
}
