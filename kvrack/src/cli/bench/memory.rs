//! `bench memory`: what mapping ahead saves, and what an idle server holds.

use std::{hint::black_box, path::Path, sync::Arc, time::Instant};

use kvrack_backend::{Result, show_size};
use kvrack_manager::{Wait, config::memory_limit};
use kvrack_memory::elastic::{HostMapper, KvOptions, PageAllocator, PageBudget};
use serde_json::json;

use super::{
    args::{Args, MIB},
    harness::{Row, Unit, ensure, paired},
    served::serve,
    setup::{chain_of, config, status_bytes},
};

/// The pages that a round allocates.
const PAGES: usize = 16;
const TIER: u64 = 16 << 30;

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let mut rows = idle_server(scratch).await?;
    rows.push(map_ahead(args).await?);
    Ok(rows)
}

async fn map_ahead(args: &Args) -> Result<Row> {
    let ahead = KvOptions::new(1, 1, 1).map_ahead;
    let [costs] = paired(args.rounds, async || allocate(ahead), async || allocate(0)).await?;
    let work = "allocate a 2 MiB page that was mapped ahead";
    Ok(Row::new("memory", work, Unit::Microseconds(PAGES), "map and touch", &costs))
}

/// The seconds that allocating takes, page by page. The thread catches up between the calls, as it
/// would while an engine computes. The host's mapper touches what it maps.
fn allocate(map_ahead: usize) -> Result<[f64; 1]> {
    let budget = PageBudget::new(PAGES + map_ahead);
    let mut options = KvOptions::new(1, PAGES + map_ahead, budget.page_size());
    (options.min_pages, options.map_ahead) = (0, map_ahead);
    let allocator = PageAllocator::new(Arc::new(HostMapper::new()), &budget, &options)?;
    let mut seconds = 0.0;
    for _ in 0..PAGES {
        allocator.settle()?;
        let is_ahead = allocator.usage().idle_pages > 0;
        ensure(is_ahead == (map_ahead > 0), "a page to be mapped ahead, except in the baseline")?;
        let start = Instant::now();
        black_box(allocator.allocate(1)?);
        seconds += start.elapsed().as_secs_f64();
    }
    ensure(allocator.usage().allocated_pages == PAGES, "every page to be allocated")?;
    Ok([seconds])
}

/// The whole process is weighed, so the figure includes this command and a client.
async fn idle_server(scratch: &Path) -> Result<Vec<Row>> {
    // A tier that the host could not fill is refused.
    let tier = memory_limit().filter(|limit| *limit < TIER / 8 * 9).map_or(TIER, |it| it / 4);
    let config = config(scratch, json!({"type": "cpu"}), tier as usize)?;
    let manager = crate::builder(config.clone()).open().await?;
    let served = serve(manager.clone(), config).await?;
    let segment = served.client.status().await?.pool.capacity_bytes / 64;
    let weigh = |state: &str| -> Result<Row> {
        let budget = ("a segment + 64 MiB", segment as f64 + (64 * MIB) as f64);
        let work = format!("idle server with a {} cpu tier, {state}", show_size(tier));
        Ok(Row::once("memory", work, "bytes", status_bytes("VmRSS")? as f64, budget))
    };
    let empty = weigh("empty")?;
    let chain = chain_of(&[1])?;
    // Not through the client, whose view of the segment would count a second time.
    manager.put(&chain, &[vec![1; MIB]], Wait::ForRoom).await?;
    ensure(manager.lookup(&chain).await.chunks() == 1, "the chunk to be stored")?;
    let rows = vec![empty, weigh("one chunk")?];
    manager.close().await?;
    Ok(rows)
}
