//! A toy engine that uses kvrack. Its tests hold and break the storage under it, with no sleep.
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;

use kvrack::{Manager, Namespace, Result, Wait};

/// The KV of one token, which is also one chunk.
pub type Kv = [u8; 4];

/// A prompt's KV, and what it cost.
#[derive(Debug, PartialEq)]
pub struct Prefilled {
    pub kv: Vec<Kv>,
    pub computed: usize,
}

/// Loads what is cached of a prompt, computes the rest, and stores it.
pub async fn prefill(cache: &Manager, prompt: &[u32]) -> Result<Prefilled> {
    let chain = Namespace::builder("toy").chunk_tokens(1).build()?.chain(prompt)?;
    let mut kv = vec![Kv::default(); prompt.len()];
    // A lookup is only an upper bound. What counts is how many chunks the load gives.
    let loaded = cache.lookup(&chain).await.read_into(&mut kv).await?;
    for (kv, token) in kv.iter_mut().zip(prompt).skip(loaded) {
        *kv = token.to_le_bytes();
    }
    cache.put(&chain, &kv, Wait::ForRoom).await?;
    Ok(Prefilled { kv, computed: prompt.len() - loaded })
}
