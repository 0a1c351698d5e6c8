//! Stores and loads through a manager: what is valid afterwards, and what is never touched.
#![cfg(test)]

mod common;

use std::{ops::Range, pin::pin};

use common::{bind, chain, cpu, noise, open};
use futures_util::FutureExt;
use kvrack_backend::{ErrorKind, Result};
use kvrack_connector::{Connector, Layout};
use kvrack_manager::{Chain, Wait};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::json;

/// An engine with a prompt in `source`, which loads it into other blocks of `target`.
struct Engine {
    connector: Connector,
    layout: Layout,
    chain: Chain,
    source: Vec<Vec<u8>>,
    target: Vec<Vec<u8>>,
    from: Vec<u32>,
    to: Vec<u32>,
}

impl Engine {
    /// A chunk is two blocks of two layers. With a mock, that is the only tier, over a small pool.
    async fn new(mock: Option<&Mock>, chunks: usize, chunk_bytes: usize) -> Self {
        let lower =
            json!({"pool": {"staging": "4MiB"}, "tiers": [{"type": "m", "capacity": "64MiB"}]});
        let manager = open(if mock.is_some() { lower } else { cpu() }, mock).await;
        let layout = Layout::pages(2, chunks * 2, chunk_bytes / 4, 2).unwrap();
        let shuffled = |seed| {
            let mut ids: Vec<_> = (0..layout.blocks() as u32).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut ids);
            ids
        };
        Self {
            connector: Connector::new(manager, 2).unwrap(),
            chain: chain("model", chunks),
            source: noise(&layout, 1),
            target: noise(&layout, 2),
            from: shuffled(1),
            to: shuffled(2),
            layout,
        }
    }

    /// With the whole prompt stored and flushed.
    async fn stored(mock: Option<&Mock>, chunks: usize, chunk_bytes: usize) -> Self {
        let mut engine = Self::new(mock, chunks, chunk_bytes).await;
        assert_eq!(engine.store(0..chunks).await, Ok(chunks));
        engine.connector.manager().flush().await.unwrap();
        engine
    }

    async fn store(&mut self, range: Range<usize>) -> Result<usize> {
        let (memory, ids) = (bind(&self.layout, &mut self.source), &self.from[blocks(&range)]);
        self.connector.store(&self.chain, range, &memory, ids, Wait::ForRoom).await
    }

    async fn load(&mut self, range: Range<usize>) -> Result<usize> {
        let lease = self.connector.manager().lookup(&self.chain).await;
        let (mut memory, ids) = (bind(&self.layout, &mut self.target), &self.to[blocks(&range)]);
        self.connector.load(&lease, range, &mut memory, ids).await
    }

    /// These chunks have arrived, and no other byte has changed.
    #[track_caller]
    fn assert_holds(&self, chunks: Range<usize>) {
        let page = self.layout.chunk_bytes() / 4;
        let mut expected = noise(&self.layout, 2);
        for (layer, source) in expected.iter_mut().zip(&self.source) {
            for block in blocks(&chunks) {
                let (from, to) = (self.from[block] as usize * page, self.to[block] as usize * page);
                layer[to..][..page].copy_from_slice(&source[from..][..page]);
            }
        }
        assert!(self.target == expected, "the memory does not hold exactly chunks {chunks:?}");
    }
}

fn blocks(chunks: &Range<usize>) -> Range<usize> {
    chunks.start * 2..chunks.end * 2
}

#[track_caller]
fn assert_refused(result: Result<usize>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
}

#[tokio::test]
async fn ranges_take_their_own_block_ids_and_cached_chunks_are_passed_over() {
    let mut engine = Engine::new(None, 8, 4096).await;
    assert_eq!(engine.store(0..3).await, Ok(3));
    assert_eq!(engine.store(1..6).await, Ok(5));
    assert_eq!(engine.connector.manager().status().await.unwrap().stored_chunks, 6);
    assert_eq!(engine.load(7..8).await, Ok(0));
    assert_eq!(engine.load(3..3).await, Ok(0));
    assert_eq!(engine.load(2..8).await, Ok(4));
    engine.assert_holds(2..6);
}

#[tokio::test]
async fn when_chunk_k_fails_exactly_k_are_valid_and_the_rest_untouched() {
    for fault in [Fault::Error, Fault::ShortRead, Fault::Damage] {
        for k in [0, 1, 5] {
            let mock = Mock::new("m").persistent();
            let mut engine = Engine::stored(Some(&mock), 6, 4096).await;
            mock.fail_key(Op::Get, engine.chain.keys()[k], fault);
            assert_eq!(engine.load(0..6).await, Ok(k), "{fault:?}");
            engine.assert_holds(0..k);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prompt_larger_than_the_pool_streams_through_on_a_task() {
    let task = tokio::spawn(async {
        let mut engine = Engine::stored(Some(&Mock::new("m")), 40, 256 << 10).await;
        assert_eq!(engine.load(0..40).await, Ok(40));
        engine.assert_holds(0..40);
    });
    task.await.unwrap();
}

#[tokio::test]
async fn a_read_that_ends_after_its_load_was_dropped_never_reaches_the_engine() {
    let mock = Mock::new("m");
    let mut engine = Engine::stored(Some(&mock), 4, 4096).await;
    let gate = mock.gate(Op::Get);
    tokio::select! {
        _ = engine.load(0..4) => panic!("the load passed a closed gate"),
        () = gate.arrived(1) => gate.open(),
    }
    let lease = engine.connector.manager().lookup(&engine.chain).await;
    assert_eq!(lease.read_into(&mut [[0; 4096]; 4]).await, Ok(4));
    drop(lease);
    engine.assert_holds(0..0);
    assert_eq!(engine.connector.manager().status().await.unwrap().leases, 0);
}

#[tokio::test]
async fn a_large_copy_yields_midway_and_a_store_dropped_there_stores_nothing() {
    let mut engine = Engine::new(None, 1, 12 << 20).await;
    let manager = engine.connector.manager().clone();
    {
        // The poll that gets the buffer also makes the first step of the copy.
        let mut store = pin!(engine.store(0..1));
        while manager.status().await.unwrap().pool.used_bytes == 0 {
            assert!(store.as_mut().now_or_never().is_none(), "the copy never yielded");
            tokio::task::yield_now().await;
        }
    }
    assert_eq!(manager.lookup(&engine.chain).await.chunks(), 0);
    assert_eq!(manager.status().await.unwrap().pool.used_bytes, 0);
    assert_eq!(engine.store(0..1).await, Ok(1));
    assert_eq!(engine.load(0..1).now_or_never(), None);
    assert_eq!(engine.load(0..1).await, Ok(1));
    engine.assert_holds(0..1);
}

#[tokio::test]
async fn small_chunks_in_ram_are_copied_without_a_wait() {
    let mut engine = Engine::new(None, 16, 4096).await;
    // The first store may wait for the pool to map memory.
    assert_eq!(engine.store(0..1).await, Ok(1));
    assert_eq!(engine.store(1..16).now_or_never(), Some(Ok(15)));
    assert_eq!(engine.load(0..16).now_or_never(), Some(Ok(16)));
    engine.assert_holds(0..16);
}

#[tokio::test]
async fn a_chunk_of_another_length_is_refused_unwritten() {
    for len in [4095, 4097] {
        let mut engine = Engine::new(None, 1, 4096).await;
        let manager = engine.connector.manager();
        manager.put(&engine.chain, &[vec![1; len]], Wait::ForRoom).await.unwrap();
        let words = format!("chunk 0 has {len} bytes, but layout \"L2 B2 C1024\" has 4096");
        assert_refused(engine.load(0..1).await, &words);
        engine.assert_holds(0..0);
    }
}

#[tokio::test]
async fn wrong_block_ids_are_refused_before_any_chunk_moves() {
    let mut engine = Engine::new(None, 2, 4096).await;
    let Engine { connector, layout, chain, source, .. } = &mut engine;
    let memory = bind(layout, source);
    let store = |range, ids| connector.store(chain, range, &memory, ids, Wait::ForRoom);
    assert_refused(
        store(1..2, &[0, 1, 2, 3]).await,
        "4 block ids for chunks 1..2; give 2 for each",
    );
    assert_refused(store(0..2, &[0, 1, 2, 4]).await, "block id 4, at index 3, is past the end");
    assert_refused(store(1..3, &[0, 1, 2, 3]).await, "1..3");
    assert_eq!(connector.manager().status().await.unwrap().stored_chunks, 0);

    assert_eq!(engine.store(0..2).await, Ok(2));
    engine.to = vec![0, 1, 2, 0];
    assert_refused(engine.load(0..2).await, "block id 0 is named twice");
    engine.to = vec![0, 1, 2, 9];
    assert_refused(engine.load(0..2).await, "block id 9");
    engine.assert_holds(0..0);
}

#[tokio::test]
async fn a_connector_needs_a_thread() {
    let refused = Connector::new(open(cpu(), None).await, 0).map(|_| 0);
    assert_refused(refused, "0 threads; choose 1 to 64");
}
