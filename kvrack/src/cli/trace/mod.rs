//! Requests to replay, from a trace file or from a generated workload.

mod blocks;
mod chat;
mod line;
mod reader;
mod sequence;
mod source;

use std::time::Duration;

pub(super) use chat::Chat;
pub(super) use source::{Requests, Source};

/// The tokens of a chunk, and by default those that one id of a trace stands for.
pub(super) const CHUNK_TOKENS: usize = 512;

/// One prompt.
#[derive(Debug, PartialEq)]
pub(crate) struct Request {
    /// When it arrived.
    pub(super) at: Duration,
    /// An id for each full chunk. A chunk's identity is its id with all those before it.
    pub(super) ids: Vec<u64>,
    /// The tokens of the prompt after its last full chunk.
    pub(super) partial_tokens: usize,
    /// The length of the reply.
    pub(super) output_tokens: usize,
    /// The share of the trace that has been read, if its size is known.
    pub(super) read: Option<f64>,
}

impl Request {
    /// The tokens of its prompt and of its reply.
    pub(super) fn lengths(&self) -> (u32, u32) {
        ((self.ids.len() * CHUNK_TOKENS + self.partial_tokens) as u32, self.output_tokens as u32)
    }
}
