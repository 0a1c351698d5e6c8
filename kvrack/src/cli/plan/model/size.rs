//! What the layers of a model keep, added up.

use kvrack_backend::{Error, Result};
use serde::Serialize;

use crate::cli::trace::CHUNK_TOKENS;

/// The error for a model whose size is not known.
pub(super) fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::input(format!("{cause}; give --capacity-chunks and leave out --model"))
}

/// The product of a tensor's dimensions. One that overflows is refused by [`Sizes::checked`].
pub(super) fn product<const N: usize>(factors: [u64; N]) -> u64 {
    factors.into_iter().fold(1, u64::saturating_mul)
}

#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Sizes {
    /// A chunk with every attention layer, as if no window ever moved on.
    #[serde(skip)]
    pub(crate) chunk_bytes: u64,
    /// The part of a chunk that is kept all along a prompt.
    pub(crate) full_attention_bytes: u64,
    /// One window of each layer that has one. It is kept only where a hit can end.
    pub(crate) window_bytes: u64,
    /// One state of each recurrent layer, which is kept in the same places.
    pub(crate) state_bytes: u64,
}

impl Sizes {
    /// Adds a layer that keeps so many bytes for each `tokens` tokens of a whole prompt.
    pub(super) fn add_full(&mut self, bytes: u64, tokens: u64) {
        let bytes = product([bytes, CHUNK_TOKENS as u64 / tokens]);
        self.chunk_bytes = self.chunk_bytes.saturating_add(bytes);
        self.full_attention_bytes = self.full_attention_bytes.saturating_add(bytes);
    }

    /// Adds a layer that keeps only the last `kept_tokens` before a place where a hit can end.
    pub(super) fn add_window(&mut self, token_bytes: u64, kept_tokens: u64) {
        let chunk_bytes = product([token_bytes, CHUNK_TOKENS as u64]);
        self.chunk_bytes = self.chunk_bytes.saturating_add(chunk_bytes);
        self.window_bytes = self.window_bytes.saturating_add(product([token_bytes, kept_tokens]));
    }

    pub(super) fn add_state(&mut self, bytes: u64) {
        self.state_bytes = self.state_bytes.saturating_add(bytes);
    }

    pub(super) fn checked(self) -> Result<Self> {
        if self.chunk_bytes == 0 {
            Err(refusal("it has no attention layer, so its KV does not grow with a prompt"))
        } else if [self.chunk_bytes, self.window_bytes, self.state_bytes].contains(&u64::MAX) {
            Err(refusal("no model is this large"))
        } else {
            Ok(self)
        }
    }
}
