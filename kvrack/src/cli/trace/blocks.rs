//! From a trace's ids, each of which stands for a block of tokens, to ids of chunks.

use std::hash::{DefaultHasher, Hash, Hasher};

use kvrack_backend::{Error, Result};

use super::CHUNK_TOKENS;

pub(super) const MAX_BLOCK_TOKENS: u32 = 1 << 16;

/// The tokens that one id stands for, if the user has said so.
#[derive(Clone, Copy)]
pub(super) struct Blocks(pub(super) Option<u32>);

impl Blocks {
    /// An id for each full chunk of a prompt of `tokens` tokens.
    pub(super) fn chunk_ids(self, ids: &[u64], tokens: usize, reply: usize) -> Result<Vec<u64>> {
        let block = self.0.map_or(CHUNK_TOKENS, |block| block as usize);
        let chunks = tokens / CHUNK_TOKENS;
        // Some traces have ids for the reply too. Without the flag those look like smaller blocks.
        let covered = if self.0.is_some() { tokens + reply } else { tokens };
        if ids.len() < (tokens / block).max((chunks * CHUNK_TOKENS).div_ceil(block)) {
            return Err(mismatch("few", ids.len(), tokens, block));
        }
        if ids.len() > covered / block + 1 {
            return Err(mismatch("many", ids.len(), tokens, block));
        }
        // An id may name only its own block and not those before it, so each of a chunk's counts.
        let id = |chunk: usize| {
            let (start, end) = (chunk * CHUNK_TOKENS, (chunk + 1) * CHUNK_TOKENS);
            match &ids[start / block..end.div_ceil(block)] {
                [id] => *id,
                several => {
                    let mut hasher = DefaultHasher::new();
                    several.hash(&mut hasher);
                    hasher.finish()
                }
            }
        };
        Ok((0..chunks).map(id).collect())
    }
}

fn mismatch(how: &str, ids: usize, tokens: usize, block: usize) -> Error {
    let mut sizes = (0..=MAX_BLOCK_TOKENS.ilog2()).map(|power| 1usize << power);
    let fix = match sizes.find(|size| tokens.div_ceil(*size) == ids || tokens / size == ids) {
        Some(size) if size != block && ids > 0 => {
            format!("if an id stands for {size} tokens, give --block-tokens {size}")
        }
        _ => "give --block-tokens with the tokens that one id stands for".to_owned(),
    };
    Error::input(format!(
        "hash_ids: {ids} are too {how} for {tokens} tokens in blocks of {block}; {fix}"
    ))
}
