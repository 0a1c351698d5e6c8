//! Chunks of one block, as vLLM's connector makes them by default, against chunks of 256 tokens.

use std::path::Path;

use kvrack_backend::Result;
use kvrack_connector::{Connector, Layout};
use kvrack_manager::Namespace;
use serde_json::json;
use tokio::sync::Mutex;

use super::{
    args::Args,
    harness::{Row, Unit, paired},
    round_trip::Work,
    served::serve,
    setup::{block_tables, config, disk_tier, random_bytes, thread_counts},
};

const LAYERS: usize = 32;
/// A token's keys and values in one head of Llama-3-8B.
const CONTENT: usize = 2 * 128 * 2;
const LARGE_CHUNK: usize = 256;
/// The tokens of a block, and the KV heads of a rank.
const PAGES: [(usize, usize); 3] = [(64, 8), (64, 1), (16, 1)];

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let memory = Mutex::new([1, 2].map(|seed| random_bytes(args.data, seed)));
    let (mut rows, threads) = (Vec::new(), thread_counts()?.into_iter().max().unwrap_or(1));
    for (name, tier) in [("cpu", json!({"type": "cpu"})), ("disk", disk_tier("chunks"))] {
        let config = config(scratch, tier, 2 * args.data)?;
        let manager = crate::builder(config.clone()).open().await?;
        let served = serve(manager.clone(), config).await?;
        let connector = Connector::new(served.client.clone(), threads)?;
        for (block, heads) in PAGES {
            let blocks = args.data / (LAYERS * block * heads * CONTENT);
            let [stored, loaded] = block_tables(blocks);
            let round = async |chunk_tokens: usize, is_checked: bool| {
                let sizes = [LAYERS, blocks, block, heads, CONTENT];
                let layout = &Layout::packed("L|BNHC", &sizes, chunk_tokens / block)?;
                let namespace = Namespace::builder("bench").layout(layout.name());
                let namespace = namespace.chunk_tokens(chunk_tokens).build()?;
                let chain = &namespace.chain(&vec![0; blocks * block])?;
                let [source, target] = &mut *memory.lock().await;
                let mut work =
                    Work { layout, chain, source, target, stored: &stored, loaded: &loaded };
                if is_checked {
                    work.check(&connector).await?;
                }
                work.round(&connector).await
            };
            let small = async || round(block, false).await;
            let costs =
                paired(args.rounds, small, async || round(LARGE_CHUNK, false).await).await?;
            round(block, true).await?;
            for (way, costs) in ["store", "load"].into_iter().zip(&costs) {
                let work = format!("{way}, {name}, {block} tokens of {heads} of the 8 heads");
                let unit = Unit::Throughput(args.data);
                rows.push(Row::new("chunk-size", work, unit, "256 tokens", costs));
            }
        }
        manager.close().await?;
    }
    Ok(rows)
}
