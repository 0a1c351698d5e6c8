//! Numbered prompts whose every byte can be checked, on a `disk` tier under a small `cpu` tier.

use std::path::Path;

use kvrack::{Chain, Config, Manager, Namespace, Result, Wait};
use serde_json::json;

/// The chunks of every prompt.
pub const CHUNKS: usize = 8;

/// A manager whose `disk` tier of this capacity lies in `folder/chunks`.
pub async fn open(folder: &Path, capacity: &str) -> Result<Manager> {
    let disk =
        json!({"type": "disk", "capacity": capacity, "options": {"path": folder.join("chunks")}});
    let tiers = json!([{"type": "cpu", "capacity": "1MiB"}, disk]);
    let config = json!({"state_dir": folder, "pool": {"staging": "8MiB"}, "tiers": tiers});
    kvrack::builder(Config::from_value(config)?).open().await
}

/// Stores a prompt, waiting for room.
pub async fn store(manager: &Manager, prompt: u32) -> Result<usize> {
    let (chain, chunks) = prompt_of(prompt)?;
    manager.put(&chain, &chunks, Wait::ForRoom).await
}

/// How many chunks of a prompt load.
///
/// # Panics
///
/// If any of them has a wrong byte.
pub async fn load(manager: &Manager, prompt: u32) -> Result<usize> {
    let (chain, chunks) = prompt_of(prompt)?;
    let mut buffers: Vec<_> = chunks.iter().map(|chunk| vec![0xee; chunk.len()]).collect();
    let loaded = manager.lookup(&chain).await.read_into(&mut buffers).await?;
    assert!(buffers[..loaded] == chunks[..loaded], "prompt {prompt} has wrong bytes");
    Ok(loaded)
}

/// Its chunks are between 1 byte and 100 kB long, by its number.
fn prompt_of(prompt: u32) -> Result<(Chain, Vec<Vec<u8>>)> {
    let chain = Namespace::builder("model").chunk_tokens(1).build()?.chain(&[prompt; CHUNKS])?;
    let len = 1 + prompt as usize * 7919 % 100_000;
    let payload = |key: &kvrack::Key| key.as_bytes()[..31].repeat(len.div_ceil(31))[..len].to_vec();
    let chunks = chain.keys().iter().map(payload).collect();
    Ok((chain, chunks))
}
