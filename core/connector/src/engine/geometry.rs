//! How an engine's tokens map to its blocks, and its blocks to chunks.

use std::ops::Range;

use kvrack_backend::{Error, Result};
use kvrack_manager::NamespaceBuilder;

use super::plan::Blocks;

/// The layer groups and ranks of an engine. Every group is of full attention.
#[derive(Clone, Debug)]
pub struct Geometry {
    chunk_tokens: usize,
    spans: Vec<usize>,
    /// The least number of tokens that is whole blocks in every group.
    step: usize,
    pub(super) ranks: usize,
    pub(super) lookahead: usize,
}

impl Geometry {
    /// `spans` has the tokens that one block covers, for each group. Without `chunk_tokens`, a
    /// chunk is the fewest whole blocks that hold 256 tokens.
    pub fn new(spans: Vec<usize>, ranks: usize, chunk_tokens: Option<usize>) -> Result<Self> {
        let step = spans.iter().copied().try_fold(1, least_common_multiple);
        let Some(step) = step.filter(|_| !spans.is_empty() && ranks > 0) else {
            let message = format!("blocks of {spans:?} tokens on {ranks} ranks make no chunk");
            return Err(Error::input(message));
        };
        let chunk_tokens = chunk_tokens.unwrap_or(256_usize.next_multiple_of(step));
        if chunk_tokens == 0 || !chunk_tokens.is_multiple_of(step) {
            return Err(Error::input(format!(
                "chunk_tokens is {chunk_tokens}, which is not whole blocks of {spans:?} tokens; \
                 give a multiple of {step}, such as {}",
                (chunk_tokens / step).max(1) * step
            )));
        }
        Ok(Self { chunk_tokens, spans, step, ranks, lookahead: 0 })
    }

    /// For a draft model whose KV at one position depends on this many tokens after it.
    #[must_use]
    pub fn with_lookahead(self, lookahead: usize) -> Self {
        Self { lookahead, ..self }
    }

    /// The tokens in a chunk.
    pub fn chunk_tokens(&self) -> usize {
        self.chunk_tokens
    }

    /// The blocks in a chunk, for each group.
    pub fn chunk_blocks(&self) -> Vec<usize> {
        self.spans.iter().map(|span| self.chunk_tokens / span).collect()
    }

    pub(super) fn describe(&self, namespace: NamespaceBuilder) -> NamespaceBuilder {
        let lookahead = if self.lookahead > 0 { self.lookahead.to_string() } else { String::new() };
        let namespace = namespace.chunk_tokens(self.chunk_tokens).field("lookahead", lookahead);
        self.spans.iter().fold(namespace, |namespace, _| namespace.group(None, self.ranks))
    }

    /// The longest hit that is of use: the last token is always computed, for its logits, and a
    /// block that is written to must not be a loaded one, which others may share.
    pub(super) fn longest_hit(&self, tokens: usize) -> usize {
        tokens.saturating_sub(1) / self.step * self.step
    }

    /// How many chunks will never change again, of so many tokens that are known and computed.
    pub(super) fn final_chunks(&self, tokens: usize) -> usize {
        tokens.saturating_sub(self.lookahead) / self.chunk_tokens
    }

    /// The blocks that hold `tokens`, from a request's block table for each group.
    pub(super) fn blocks(&self, tokens: Range<usize>, tables: &[Vec<u32>]) -> Result<Vec<Blocks>> {
        let whole = |count: usize| count.is_multiple_of(self.step);
        let of_group = |(span, table): (&usize, &Vec<u32>)| {
            let first = tokens.start / span;
            Some(Blocks { first, ids: table.get(first..tokens.end / span)?.to_vec() })
        };
        let fits = tables.len() == self.spans.len() && whole(tokens.start) && whole(tokens.end);
        let blocks: Option<Vec<_>> = self.spans.iter().zip(tables).map(of_group).collect();
        blocks.filter(|_| fits).ok_or_else(|| {
            let (lens, spans) = (tables.iter().map(Vec::len).collect::<Vec<_>>(), &self.spans);
            Error::input(format!(
                "tokens {tokens:?} are not whole blocks of tables with {lens:?} blocks of \
                 {spans:?} tokens"
            ))
        })
    }
}

fn least_common_multiple(a: usize, b: usize) -> Option<usize> {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).checked_mul(b).filter(|&multiple| multiple > 0)
}
