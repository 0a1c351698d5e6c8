//! Paged memory to the `cpu` tier and back, with the geometry of Llama-3-8B.

use std::{hint::black_box, path::Path, thread};

use kvrack_backend::Result;
use kvrack_connector::{Connector, Layout, PagedMemory};
use kvrack_manager::{Namespace, Scope, Wait};
use serde_json::json;

use super::{
    Args, MIB, ensure, fill_randomly, open,
    report::{Row, Unit},
    rounds::{paired, timed},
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
    let [mut source, mut target, from, mut to] = [1, 2, 3, 4].map(|seed| {
        let mut bytes = vec![0; args.data];
        fill_randomly(&mut bytes, seed);
        bytes
    });
    let [stored, loaded] = [1, 2].map(|seed| {
        let mut ids: Vec<_> = (0..blocks as u32).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut ids);
        ids
    });
    let manager = open(scratch, json!({"type": "cpu"}), args.data).await?;
    let namespace = Namespace::builder("bench").layout(layout.name()).build()?;
    let chain = namespace.chain(&vec![0; chunks * namespace.chunk_tokens()])?;

    let mut rows = Vec::new();
    let mut thread_counts = vec![1, thread::available_parallelism()?.get().min(4)];
    thread_counts.dedup();
    for threads in thread_counts {
        let connector = Connector::new(manager.clone(), threads)?;
        target.fill(0xee);
        let pages = PagedMemory::new(&layout, source.chunks_mut(layout.allocation_bytes()))?;
        let mut other = PagedMemory::new(&layout, target.chunks_mut(layout.allocation_bytes()))?;
        let ours = async || {
            manager.clear(Scope::All).await?;
            let store = connector.store(&chain, 0..chunks, &pages, &stored, Wait::ForRoom);
            let (_, store) = timed(store).await?;
            let load = async {
                connector.load(&manager.lookup(&chain).await, 0..chunks, &mut other, &loaded).await
            };
            let (valid, load) = timed(load).await?;
            ensure(valid == chunks, "every chunk to load").map(|()| [store.wall, load.wall])
        };
        let memcpy = async || {
            let mut copy = async || {
                black_box(&mut to).copy_from_slice(black_box(&from));
                Ok(())
            };
            Ok([timed(copy()).await?.1.wall, timed(copy()).await?.1.wall])
        };
        let costs = paired(args.rounds, ours, memcpy).await?;
        ensure(pages_of(&source, &stored).eq(pages_of(&target, &loaded)), "the stored bytes")?;
        for (way, costs) in ["store", "load"].into_iter().zip(costs) {
            let work = format!("{way}, {threads} of the CPUs, {}", connector.instruction_set());
            rows.push(Row::new("paged", work, Unit::Throughput(args.data), "memcpy on 1", &costs));
        }
    }
    manager.close().await.map(|()| rows)
}

fn pages_of<'a>(memory: &'a [u8], ids: &'a [u32]) -> impl Iterator<Item = &'a [u8]> {
    let layers = memory.chunks(memory.len() / LAYERS);
    layers.flat_map(|layer| ids.iter().map(|id| &layer[*id as usize * PAGE_BYTES..][..PAGE_BYTES]))
}
