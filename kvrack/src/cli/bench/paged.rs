//! Paged memory to the `cpu` tier and back, with the geometry of Llama-3-8B.

use std::{hint::black_box, net::Ipv4Addr, path::Path};

use kvrack_backend::{Error, Result};
use kvrack_connector::{Connector, Layout};
use kvrack_kernels::Copier;
use kvrack_manager::Namespace;
use serde_json::json;
use tokio::sync::Mutex;

use super::{
    args::Args,
    harness::{Costs, Row, Unit, paired, seconds},
    round_trip::Work,
    scrape,
    served::serve,
    setup::{block_tables, config, random_bytes, thread_counts},
};

const LAYERS: usize = 32;
/// Of one head: 16 tokens, with keys and values of 128 bf16 each.
const HEAD: [usize; 2] = [16, 2 * 128 * 2];
const CHUNK_BLOCKS: usize = 16;
/// Heads and their bytes for a token: a whole page of 64 KiB, and one rank's of 4 KiB in fp8.
const PAGES: [[usize; 2]; 2] = [[8, HEAD[1]], [1, HEAD[1] / 2]];

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let [mut source, mut target, from, mut to] =
        [1, 2, 3, 4].map(|seed| random_bytes(args.data, seed));
    let mut memcpy = async || {
        let mut copy = async || {
            black_box(&mut to).copy_from_slice(black_box(&from));
            Ok(())
        };
        Ok([seconds(copy()).await?, seconds(copy()).await?])
    };
    let mut config = config(scratch, json!({"type": "cpu"}), args.data)?;
    config.server.http = Some((Ipv4Addr::LOCALHOST, 0).into());
    let manager = crate::builder(config.clone()).open().await?;
    let served = serve(manager.clone(), config).await?;

    let (mut rows, mut scraped, unit) = (Vec::new(), Vec::new(), Unit::Throughput(args.data));
    for page @ [heads, head_bytes] in PAGES {
        let page_bytes = HEAD[0] * heads * head_bytes;
        let blocks = args.data / LAYERS / page_bytes;
        let layout =
            Layout::packed("L|BNHC", &[LAYERS, blocks, HEAD[0], heads, head_bytes], CHUNK_BLOCKS)?;
        let namespace = Namespace::builder("bench").layout(layout.name()).build()?;
        let chain = namespace.chain(&vec![0; blocks / CHUNK_BLOCKS * namespace.chunk_tokens()])?;
        let [stored, loaded] = block_tables(blocks);
        let (source, target) = (&mut source, &mut target);
        let work = Work {
            layout: &layout,
            chain: &chain,
            source,
            target,
            stored: &stored,
            loaded: &loaded,
        };
        let work = Mutex::new(work);
        let round = async |connector: &Connector| work.lock().await.round(connector).await;

        for (threads, set, is_fastest) in copiers()? {
            let copier = Copier::new(threads)?.using(set).ok_or(Error::input(set))?;
            let embedded = Connector::new(manager.clone(), 1)?.with_copier(copier);
            let mut add = |ways: [&str; 2], baseline, costs: [Costs; 2]| {
                for (way, costs) in ways.into_iter().zip(costs) {
                    let kib = page_bytes >> 10;
                    let work = format!("{way}, {kib} KiB pages, {threads} of the CPUs, {set}");
                    rows.push(Row::new("paged", work, unit, baseline, &costs));
                }
            };
            let costs = paired(args.rounds, async || round(&embedded).await, &mut memcpy).await?;
            add(["store", "load"], "memcpy on 1", costs);
            work.lock().await.check(&embedded).await?;
            if !is_fastest || page != PAGES[0] {
                continue;
            }
            let remote = Connector::new(served.client.clone(), threads)?;
            let (ours, baseline) = (async || round(&remote).await, async || round(&embedded).await);
            let costs = paired(args.rounds, ours, baseline).await?;
            add(["store through a server", "load through a server"], "embedded", costs);
            if let Some(http) = served.http.filter(|_| threads == 1) {
                let work = async || round(&remote).await.map(drop);
                scraped.extend(scrape::run(args.rounds, http, work).await?);
            }
            work.lock().await.check(&remote).await?;
        }
    }
    rows.append(&mut scraped);
    manager.close().await.map(|()| rows)
}

/// Threads, an instruction set, and whether that is the fastest. The slower ones stand for older CPUs.
fn copiers() -> Result<Vec<(usize, &'static str, bool)>> {
    let mut sets = Copier::instruction_sets();
    let fastest = sets.next().unwrap_or_default();
    let slower = sets.filter(|set| *set != "portable").map(|set| (1, set, false));
    Ok(thread_counts()?.into_iter().map(|threads| (threads, fastest, true)).chain(slower).collect())
}
