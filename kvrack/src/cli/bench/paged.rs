//! Paged memory to the `cpu` tier and back, with the geometry of Llama-3-8B.

use std::{hint::black_box, net::Ipv4Addr, path::Path};

use kvrack_backend::Result;
use kvrack_connector::{Connector, Layout};
use kvrack_manager::Namespace;
use serde_json::json;
use tokio::sync::Mutex;

use super::{
    args::{Args, MIB},
    harness::{Row, Unit, paired, seconds},
    round_trip::Work,
    scrape,
    served::serve,
    setup::{block_tables, config, random_bytes, thread_counts},
};

const LAYERS: usize = 32;
/// 16 tokens, 8 heads, and keys and values of 128 bf16 each.
const PAGE: [usize; 3] = [16, 8, 2 * 128 * 2];
const PAGE_BYTES: usize = PAGE[0] * PAGE[1] * PAGE[2];
const CHUNK_BLOCKS: usize = 16;

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let (blocks, chunks) = (args.data / LAYERS / PAGE_BYTES, args.data / (32 * MIB));
    let layout =
        Layout::packed("L|BNHC", &[LAYERS, blocks, PAGE[0], PAGE[1], PAGE[2]], CHUNK_BLOCKS)?;
    let [mut source, mut target, from, mut to] =
        [1, 2, 3, 4].map(|seed| random_bytes(args.data, seed));
    let [stored, loaded] = block_tables(blocks);
    let mut config = config(scratch, json!({"type": "cpu"}), args.data)?;
    config.server.http = Some((Ipv4Addr::LOCALHOST, 0).into());
    let manager = crate::builder(config.clone()).open().await?;
    let served = serve(manager.clone(), config).await?;
    let namespace = Namespace::builder("bench").layout(layout.name()).build()?;
    let chain = namespace.chain(&vec![0; chunks * namespace.chunk_tokens()])?;

    let (mut rows, mut scraped) = (Vec::new(), Vec::new());
    for threads in thread_counts()? {
        let embedded = Connector::new(manager.clone(), threads)?;
        let remote = Connector::new(served.client.clone(), threads)?;
        let mut work = Work {
            layout: &layout,
            chain: &chain,
            source: &mut source,
            target: &mut target,
            stored: &stored,
            loaded: &loaded,
        };
        let memcpy = async || {
            let mut copy = async || {
                black_box(&mut to).copy_from_slice(black_box(&from));
                Ok(())
            };
            Ok([seconds(copy()).await?, seconds(copy()).await?])
        };
        let [store, load] =
            paired(args.rounds, async || work.round(&embedded).await, memcpy).await?;
        work.check(&embedded).await?;
        let shared = Mutex::new(work);
        let round = async |connector| shared.lock().await.round(connector).await;
        let [remote_store, remote_load] =
            paired(args.rounds, async || round(&remote).await, async || round(&embedded).await)
                .await?;
        if let Some(http) = served.http.filter(|_| threads == 1) {
            let work = async || round(&remote).await.map(drop);
            scraped.extend(scrape::run(args.rounds, http, work).await?);
        }
        shared.into_inner().check(&remote).await?;
        for (way, baseline, costs) in [
            ("store", "memcpy on 1", store),
            ("load", "memcpy on 1", load),
            ("store through a server", "embedded", remote_store),
            ("load through a server", "embedded", remote_load),
        ] {
            let work = format!("{way}, {threads} of the CPUs, {}", embedded.instruction_set());
            rows.push(Row::new("paged", work, Unit::Throughput(args.data), baseline, &costs));
        }
    }
    rows.append(&mut scraped);
    manager.close().await.map(|()| rows)
}
