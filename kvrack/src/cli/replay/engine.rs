//! Serves requests as vLLM does, through the real scheduler and workers.
//!
//! Each load and save ends before the next begins, and the ranks take turns. So the hits of a
//! replay do not depend on how its threads are scheduled.

use std::{collections::BTreeMap, num::NonZeroUsize, ops::Range, thread, time::Duration};

use kvrack_backend::{Completion, Error, Key, Result};
use kvrack_connector::{
    Connector,
    engine::{BlockingWorker, Geometry, Group, Kind, Prompt, Ranks, Scheduler},
};
use kvrack_manager::{
    Manager, ManualClock, Namespace, Wait,
    service::{TOKEN_TIME, key_after},
};
use lru::LruCache;
use tokio::runtime::Handle;

use super::{pages::Pages, report::Tally};
use crate::cli::trace::{CHUNK_TOKENS, Request};

const MODEL: &str = "kvrack-replay";
/// Names the payload function.
const REVISION: &str = "2";
const MAX_COPY_THREADS: usize = 4;
const LOOKUP_POLL: Duration = Duration::from_micros(100);

#[derive(clap::Args)]
pub(super) struct Options {
    /// Tensor-parallel ranks, each with an equal share of every chunk
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) ranks: usize,
    /// The size of the engine's own LRU prefix cache, which is asked first
    #[arg(long, value_name = "CHUNKS", default_value_t = 0)]
    engine_cache: usize,
    /// The most tokens that one step of a prefill computes [default: the whole prompt]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    step_tokens: Option<u32>,
}

/// A request that the engine is working on.
struct Running {
    id: String,
    /// For each chunk of the prompt and the reply, a hash of all ids up to it.
    names: Vec<Key>,
    /// How many chunks the next save passes over.
    saved: usize,
}

pub(super) struct Engine {
    scheduler: Scheduler,
    workers: Vec<BlockingWorker>,
    pages: Pages,
    /// The names of the chunks that the engine has itself. It is asked before kvrack is.
    prefix_cache: Option<LruCache<Key, ()>>,
    step_tokens: usize,
    clock: ManualClock,
    /// Requests that generate, by the time that their next chunk is full and by their number. Each
    /// has the ids of the chunks that it has yet to generate.
    answering: BTreeMap<(Duration, u64), Completion>,
    decoding: BTreeMap<(Duration, u64), (Running, Vec<u64>)>,
    pub(super) tally: Tally,
}

impl Engine {
    pub(super) async fn new(
        manager: Manager,
        clock: ManualClock,
        chunk_bytes: usize,
        options: &Options,
    ) -> Result<Self> {
        let Options { ranks, engine_cache, step_tokens } = *options;
        if !chunk_bytes.is_multiple_of(ranks) {
            return Err(Error::input(format!(
                "{ranks} ranks cannot share a chunk of {chunk_bytes} bytes equally; change \
                 --ranks or --chunk-bytes"
            )));
        }
        let pages = Pages::new(chunk_bytes, ranks)?;
        let group = Group::new(Kind::Full, CHUNK_TOKENS / pages.layout.chunk_blocks());
        let geometry = Geometry::new(&[group], Ranks::new(ranks, 1), Some(CHUNK_TOKENS))?;
        // The layout's name holds the chunk's size, so runs of different sizes share no key.
        let namespace = Namespace::builder(MODEL).revision(REVISION).layout(pages.layout.name());

        // A store of nothing refuses a chunk that cannot fit, before memory is taken for one.
        let nothing = namespace.clone().build()?.chain(&[])?;
        manager.store(&nothing, 0..0, chunk_bytes / ranks, Wait::Never)?.finish().await?;

        // The other cores are for the tiers.
        let threads = thread::available_parallelism().map_or(1, |cores| cores.get() / 2);
        let connector = Connector::new(manager.clone(), threads.clamp(1, MAX_COPY_THREADS))?;
        let worker = |rank| {
            BlockingWorker::new(connector.clone(), Handle::current(), rank, pages.layout.clone())
        };
        Ok(Self {
            scheduler: Scheduler::new(manager, Handle::current(), namespace, geometry)?,
            workers: (0..ranks).map(worker).collect::<Result<_>>()?,
            pages,
            prefix_cache: NonZeroUsize::new(engine_cache).map(LruCache::sparse),
            step_tokens: step_tokens.unwrap_or(u32::MAX) as usize,
            clock,
            decoding: BTreeMap::new(),
            answering: BTreeMap::new(),
            tally: Tally::default(),
        })
    }

    /// Loads what hits of a prompt, and computes and saves the rest. The chunks of `reply` are
    /// left to [`decode_until`](Self::decode_until).
    pub(super) fn prefill(&mut self, request: &Request, reply: Vec<u64>) -> Result<()> {
        self.clock.set(request.at);
        let (number, chunks) = (self.tally.requests, request.ids.len());
        let names = request.ids.iter().chain(&reply).scan(Key::new([0; 32]), |name, id| {
            *name = key_after(*name, &[*id as u32, (id >> 32) as u32]);
            Some(*name)
        });
        let mut running = Running { id: number.to_string(), names: names.collect(), saved: 0 };
        // An engine always computes the last token, so one more lets the last chunk hit.
        let prompt = Prompt::new([vec![0], tokens_of(&request.ids)].concat());
        self.scheduler.arrive(&running.id, Some(prompt))?;

        let is_own = |name: &&Key| self.prefix_cache.as_ref().is_some_and(|it| it.contains(*name));
        let own_hits = running.names[..chunks].iter().take_while(is_own).count();
        let loaded = self.load(&mut running, own_hits)?;
        let mut computed = (own_hits + loaded) * CHUNK_TOKENS;
        while running.saved < chunks {
            computed = computed.saturating_add(self.step_tokens);
            self.save(&mut running, chunks.min(computed / CHUNK_TOKENS))?;
        }
        self.tally.requests += 1;
        self.tally.chunks += chunks as u64;
        self.tally.hit_chunks += loaded as u64;
        self.tally.engine_hit_chunks += own_hits as u64;

        let (prompt_tokens, output_tokens) = request.lengths();
        let end = request.at.saturating_add(TOKEN_TIME * output_tokens);
        let completion = self.scheduler.completion(&running.id, prompt_tokens, output_tokens);
        self.answering.extend(completion.map(|it| ((end, number), it)));

        let tokens_to_go = (CHUNK_TOKENS - request.partial_tokens) as u32;
        let due = request.at.saturating_add(TOKEN_TIME * tokens_to_go);
        self.continue_or_finish(running, reply, (due, number));
        Ok(())
    }

    /// Saves the generated chunks that are full by `now`, in the order of their times, and tells of
    /// the replies that have ended.
    pub(super) fn decode_until(&mut self, now: Duration) -> Result<()> {
        while let Some(next) = self.decoding.first_entry().filter(|next| next.key().0 <= now) {
            let ((at, number), (mut running, mut reply)) = next.remove_entry();
            self.clock.set(at);
            self.scheduler.extend(&running.id, &tokens_of(&[reply.remove(0)]));
            let end = running.saved + 1;
            self.save(&mut running, end)?;
            self.tally.generated_chunks += 1;
            let due = at.saturating_add(TOKEN_TIME * CHUNK_TOKENS as u32);
            self.continue_or_finish(running, reply, (due, number));
        }
        while let Some(ended) = self.answering.first_entry().filter(|next| next.key().0 <= now) {
            self.clock.set(ended.key().0);
            self.scheduler.complete(ended.remove());
        }
        Ok(())
    }

    fn continue_or_finish(&mut self, running: Running, reply: Vec<u64>, due: (Duration, u64)) {
        if let Some(cache) = &mut self.prefix_cache {
            // As in vLLM, the end of a prompt is evicted before its start.
            for name in running.names[..running.saved].iter().rev() {
                cache.put(*name, ());
            }
        }
        if reply.is_empty() {
            self.scheduler.finish(&running.id);
        } else {
            self.decoding.insert(due, (running, reply));
        }
    }

    /// Loads and checks the cached chunks from `start` on, and says how many of them arrived.
    fn load(&mut self, running: &mut Running, start: usize) -> Result<usize> {
        // This waits for the lookup even if the engine has the whole prompt itself.
        let cached = self.matched(&running.id, 0);
        running.saved = cached;
        for window in windows(start..cached, self.pages.window) {
            if window.start + self.matched(&running.id, window.start) != cached {
                // A slow load has outlived its lookup, so `saved` is not the scheduler's any more.
                self.scheduler.stop_storing(&running.id);
            }
            let tokens = window.len() * CHUNK_TOKENS;
            self.scheduler.allocated(&running.id, tokens, &[self.pages.table(window.end)])?;
            self.pages.poison(&mut self.workers, window.clone());
            let end = window.start + self.step()?.unwrap_or(window.len());
            self.tally.wrong_chunks +=
                self.pages.count_wrong(&mut self.workers, window.start..end, &running.names);
            if end < window.end {
                // After a failed load, the scheduler offers the whole prompt again.
                running.saved = 0;
                return Ok(end - start);
            }
        }
        self.scheduler.allocated(&running.id, 0, &[])?;
        Ok(cached.saturating_sub(start))
    }

    /// How many chunks can be loaded after the `computed` that the engine has.
    fn matched(&mut self, id: &str, computed: usize) -> usize {
        loop {
            if let Some(tokens) = self.scheduler.matched(id, computed * CHUNK_TOKENS) {
                return tokens / CHUNK_TOKENS;
            }
            thread::sleep(LOOKUP_POLL);
        }
    }

    /// Computes and saves the chunks up to `end`.
    fn save(&mut self, running: &mut Running, end: usize) -> Result<()> {
        for window in windows(running.saved..end, self.pages.window) {
            running.saved = window.end;
            let table = self.pages.table(window.end);
            self.scheduler.save(&running.id, window.end * CHUNK_TOKENS, &[table])?;
            self.pages.fill(&mut self.workers, window, &running.names);
            if self.step()?.is_some() {
                // A second try would read blocks that hold other chunks by then.
                self.scheduler.stop_storing(&running.id);
            }
        }
        Ok(())
    }

    /// Runs the scheduler's plan on every rank.
    ///
    /// If its job fails on any, this gives the number of leading chunks that are valid on all.
    fn step(&mut self) -> Result<Option<usize>> {
        let (plan, mut valid_blocks) = (self.scheduler.take_plan(), Vec::new());
        for finished in self.workers.iter_mut().flat_map(|worker| worker.run(plan.clone())) {
            finished.error.map_or(Ok(()), Err)?;
            valid_blocks
                .extend((!finished.report.complete).then_some(finished.report.valid_blocks));
            self.scheduler.reported(finished.report);
        }
        // No job outlives its step, so no block needs holding.
        self.scheduler.take_pins();
        Ok(valid_blocks.iter().min().map(|blocks| blocks / self.pages.layout.chunk_blocks()))
    }
}

/// A chunk's worth of tokens for each id.
fn tokens_of(ids: &[u64]) -> Vec<u32> {
    let mut tokens = vec![0; ids.len() * CHUNK_TOKENS];
    for (chunk, id) in tokens.chunks_mut(CHUNK_TOKENS).zip(ids) {
        chunk[..2].copy_from_slice(&[*id as u32, (id >> 32) as u32]);
    }
    tokens
}

fn windows(chunks: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let end = chunks.end;
    chunks.step_by(most).map(move |start| start..end.min(start + most))
}
