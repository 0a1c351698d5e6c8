//! From a request's tokens, and what stands in for tokens, to the keys of its chunks.
//!
//! An engine's own block hashes are not used: they may differ from one process to the next.

use std::ops::Range;

use kvrack_backend::Result;
use kvrack_manager::{Chain, Namespace};
use sha2::{Digest, Sha256};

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
}

impl Prompt {
    /// Plain text that is loaded and stored.
    pub fn new(tokens: Vec<u32>) -> Self {
        let (salt, adapter, inputs) = Default::default();
        Self { tokens, salt, adapter, inputs, load: true, store: true }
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

/// A hash for each full chunk of a sequence that grows.
pub(super) struct Sequence {
    namespace: Namespace,
    lookahead: usize,
    inputs: Vec<Input>,
    hashes: Vec<[u8; 32]>,
    /// The tokens after the last hashed chunk.
    rest: Vec<u32>,
}

impl Sequence {
    pub(super) fn new(namespace: Namespace, lookahead: usize, inputs: Vec<Input>) -> Self {
        Self { namespace, lookahead, inputs, hashes: Vec::new(), rest: Vec::new() }
    }

    pub(super) fn tokens(&self) -> usize {
        self.hashes.len() * self.namespace.chunk_tokens() + self.rest.len()
    }

    /// How many chunks may ever have a key.
    pub(super) fn limit(&self) -> usize {
        let unknown = self.inputs.iter().filter(|input| input.content.is_none());
        let first = unknown.map(|input| input.tokens.start).min().unwrap_or(usize::MAX);
        first.saturating_sub(self.lookahead) / self.namespace.chunk_tokens()
    }

    /// How many chunks have one now.
    pub(super) fn chunks(&self) -> usize {
        self.hashes.len().min(self.limit())
    }

    pub(super) fn extend(&mut self, tokens: &[u32]) {
        self.rest.extend(tokens);
        let (each, mut hashed) = (self.namespace.chunk_tokens(), 0);
        while let Some(window) = self.rest.get(hashed..hashed + each + self.lookahead) {
            self.hashes.push(self.hash(self.hashes.len() * each, window));
            hashed += each;
        }
        self.rest.drain(..hashed);
        self.rest.shrink_to(2 * each);
    }

    pub(super) fn chain(&self, chunks: usize) -> Result<Chain> {
        self.namespace.chain_of_hashes(self.hashes.iter().take(chunks))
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
