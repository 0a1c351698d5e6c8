//! Serves requests as an LLM engine does: looks up, loads what hit, and stores the rest.

use std::{ops::Range, thread};

use kvrack_backend::Result;
use kvrack_connector::Connector;
use kvrack_manager::{Chain, Manager, ManualClock, Namespace, Wait};

use super::{
    pages::{self, Pages},
    report::Tally,
};
use crate::cli::trace::{CHUNK_TOKENS, Request};

const MODEL: &str = "kvrack-replay";
/// Names the payload function.
const REVISION: &str = "1";
const MAX_COPY_THREADS: usize = 4;

pub(super) struct Engine {
    connector: Connector,
    clock: ManualClock,
    namespace: Namespace,
    pages: Pages,
    tally: Tally,
}

impl Engine {
    pub(super) async fn new(
        manager: Manager,
        clock: ManualClock,
        chunk_bytes: usize,
    ) -> Result<Self> {
        let namespace = namespace(chunk_bytes)?;
        // A store of nothing refuses a chunk that cannot fit, before memory is taken for one.
        manager.store(&namespace.chain(&[])?, 0..0, chunk_bytes, Wait::Never)?.finish().await?;
        let pages = Pages::new(chunk_bytes)?;
        // The other cores are for the tiers.
        let threads = thread::available_parallelism().map_or(1, |cores| cores.get() / 2);
        let connector = Connector::new(manager, threads.clamp(1, MAX_COPY_THREADS))?;
        Ok(Self { connector, clock, namespace, pages, tally: Tally::default() })
    }

    pub(super) fn tally(&self) -> Tally {
        self.tally
    }

    pub(super) async fn serve(&mut self, request: &Request) -> Result<()> {
        self.clock.set(request.at);
        let ids = request.ids.iter().map(|id| id.to_le_bytes());
        let chain = self.namespace.chain_of_hashes(ids)?;
        let hits = self.load(&chain).await?;
        self.store(&chain, hits..chain.len()).await?;
        self.tally.requests += 1;
        self.tally.chunks += chain.len() as u64;
        self.tally.hit_chunks += hits as u64;
        Ok(())
    }

    /// Loads and checks the cached prefix, and says how many chunks of it arrived.
    async fn load(&mut self, chain: &Chain) -> Result<usize> {
        let lease = self.connector.manager().lookup(chain).await;
        for window in windows(0..lease.chunks(), self.pages.window()) {
            self.pages.poison(window.len());
            let (mut memory, blocks) = self.pages.lend(window.len())?;
            let valid = self.connector.load(&lease, window.clone(), &mut memory, blocks).await?;
            self.tally.wrong_chunks +=
                self.pages.count_wrong(&chain.keys()[window.start..][..valid]);
            if valid < window.len() {
                return Ok(window.start + valid);
            }
        }
        Ok(lease.chunks())
    }

    async fn store(&mut self, chain: &Chain, chunks: Range<usize>) -> Result<()> {
        for window in windows(chunks, self.pages.window()) {
            let wanted = window.len();
            self.pages.fill(&chain.keys()[window.clone()]);
            let (memory, blocks) = self.pages.lend(wanted)?;
            // Chunks after a gap could never be hit.
            if self.connector.store(chain, window, &memory, blocks, Wait::ForRoom).await? < wanted {
                break;
            }
        }
        Ok(())
    }
}

/// The layout's name holds the chunk's size, so runs of different sizes share no key.
pub(super) fn namespace(chunk_bytes: usize) -> Result<Namespace> {
    let model = Namespace::builder(MODEL).revision(REVISION);
    model.layout(pages::layout(chunk_bytes)?.name()).chunk_tokens(CHUNK_TOKENS).build()
}

fn windows(chunks: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let end = chunks.end;
    chunks.step_by(most).map(move |start| start..end.min(start + most))
}
