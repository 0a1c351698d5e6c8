//! The arguments that say which requests to take.

use std::path::{Path, PathBuf};

use kvrack_backend::Result;

use super::{
    Chat, Request,
    blocks::{Blocks, MAX_BLOCK_TOKENS},
    reader::Reader,
};

const CHAT_REQUESTS: usize = 2_000;

/// Stop at the first error.
pub(crate) type Requests = Box<dyn Iterator<Item = Result<Request>> + Send>;

#[derive(clap::Args)]
pub(crate) struct Source {
    /// A trace in the Mooncake format, or - for standard input [default: generated chats]
    trace: Option<PathBuf>,
    /// The tokens that one of the trace's hash_ids stands for [default: 512]
    #[arg(long, value_name = "N", requires = "trace")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_BLOCK_TOKENS)))]
    block_tokens: Option<u32>,
    /// Stop after this many requests [default: all of a trace, or 2000 generated]
    #[arg(long, value_name = "N")]
    requests: Option<usize>,
    /// Which chats to generate
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "trace")]
    seed: u64,
}

impl Source {
    pub(crate) fn path(&self) -> Option<&Path> {
        self.trace.as_deref()
    }

    /// The most requests that there will be.
    pub(crate) fn limit(&self) -> Option<usize> {
        self.requests.or(self.trace.is_none().then_some(CHAT_REQUESTS))
    }

    /// The requests. Advice on a trace that cannot be read names `command`.
    pub(crate) fn open(&self, command: &'static str) -> Result<Requests> {
        let limit = self.limit().unwrap_or(usize::MAX);
        Ok(match &self.trace {
            Some(path) => {
                Box::new(Reader::open(path, command, Blocks(self.block_tokens))?.take(limit))
            }
            None => Box::new(Chat::new(self.seed).map(Ok).take(limit)),
        })
    }
}
