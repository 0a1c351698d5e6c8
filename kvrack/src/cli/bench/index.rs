//! The longest hold of the index's lock, while the index grows and starts to evict.

use std::path::Path;

use kvrack_backend::Result;
use kvrack_manager::{Scope, Wait};
use serde_json::json;

use super::{
    args::Args,
    harness::{Row, ensure},
    setup::{chain_of, config_in},
};

const BUDGET_MICROS: f64 = 2000.0;
const PROMPT_CHUNKS: usize = 128;
const CHUNK_BYTES: usize = 16;

/// RAM stands above a mock, which holds `--entries` tiny chunks. Both have the default policy.
pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let (entries, prompts) = (args.entries as usize, args.entries / PROMPT_CHUNKS as u32);
    let mock = json!({"type": "mock", "capacity": format!("{} B", entries * CHUNK_BYTES)});
    let config =
        config_in(scratch, json!({"tiers": [{"type": "cpu", "capacity": "256MiB"}, mock]}))?;
    let manager = crate::builder(config).time_lock_in_cpu().open().await?;
    let (mut rows, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    let mut note = async |phase: String| -> Result<u64> {
        let status = manager.status().await?;
        let (work, micros) =
            (format!("longest hold {phase}"), status.lock_holds.longest_seconds * 1e6);
        rows.push(Row::once("index", work, "µs", micros, ("the budget", BUDGET_MICROS)));
        Ok(status.tiers[1].evicted_chunks)
    };
    for prompt in 0..prompts + prompts / 10 + 1 {
        // Each new prompt comes with an earlier one, so that the policies have reuse to learn from.
        for prompt in [prompt, prompt.saturating_sub(random.u32(..1000))] {
            let chain = chain_of(&[prompt; PROMPT_CHUNKS])?;
            drop(manager.lookup(&chain).await);
            manager.put(&chain, &[[1; CHUNK_BYTES]; PROMPT_CHUNKS], Wait::ForRoom).await?;
        }
        // Nothing above need ever wait, and an interrupt is heard only between polls.
        tokio::task::yield_now().await;
        if prompt + 1 == prompts {
            manager.flush().await?;
            ensure(note(format!("up to {entries} entries")).await? == 0, "no eviction yet")?;
        }
    }
    manager.flush().await?;
    ensure(note("after evicting a tenth".into()).await? > 0, "evictions")?;
    manager.clear(Scope::All).await?;
    note("after clearing all".into()).await?;
    manager.close().await?;
    Ok(rows)
}
