//! The handle through which everything is done.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Error, Hint, MAX_PAYLOAD, Result};
use kvrack_chunk::Chain;

use super::{lease::Lease, store::Store};
use crate::{
    explanation::Explanation,
    params::{Scope, Wait},
    pins::pin_id,
    service::{Claim, Service},
    status::{PinStatus, Resized, Status, Verified},
};

/// A cache of chunks over some tiers, in this process or behind a server. A clone is another
/// handle to the same cache.
///
/// It needs a tokio runtime with timers. [`close`](Self::close) it to know that all is written;
/// when the last handle drops, queued writes go on for as long as the runtime does.
#[derive(Clone)]
pub struct Manager(pub(crate) Arc<dyn Service>);

impl Manager {
    /// Finds the longest prefix of `chain` that every layer group can serve on all its ranks, and
    /// leases what that needs. It reads no record, and waits for a shared tier no longer than its
    /// `lookup_timeout`. A hit there is an upper bound until it is loaded.
    pub async fn lookup(&self, chain: &Chain) -> Lease {
        Lease::new(chain, self.0.lookup(chain).await)
    }

    /// Leases the leading chunks of `range` that are cached, for a worker to load its part of what
    /// a lookup elsewhere has found. It counts as no hit and no use.
    pub async fn claim(&self, part: &Chain, range: Range<usize>) -> Lease {
        self.claim_with(part, range, Claim::default()).await
    }

    pub(crate) async fn claim_with(
        &self,
        part: &Chain,
        range: Range<usize>,
        claim: Claim,
    ) -> Lease {
        let end = range.end.min(part.len());
        Lease::new(part, self.0.claim(part, range.start.min(end)..end, claim).await)
    }

    /// Tells the tiers that [lend](Lease::borrow) the chunks of `range` whether they will be read
    /// soon. It changes no byte and counts as no use. A server's client sends nothing.
    pub async fn hint(&self, part: &Chain, range: Range<usize>, hint: Hint) -> Result<()> {
        part.check_part(&range)?;
        self.0.hint(&part.keys()[range], hint).await;
        Ok(())
    }

    /// Begins to store the chunks of `range`, of `chunk_bytes` each, straight into the pool.
    pub fn store(
        &self,
        part: &Chain,
        range: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Store> {
        part.check_part(&range)?;
        check_len(chunk_bytes)?;
        self.0.store(part, range, chunk_bytes, wait).map(Store)
    }

    /// Stores a copy of each chunk of `part`, all of one length, and says how many were accepted or
    /// cached already.
    pub async fn put(
        &self,
        part: &Chain,
        chunks: &[impl AsRef<[u8]>],
        wait: Wait,
    ) -> Result<usize> {
        if chunks.len() != part.len() {
            let (given, needed) = (chunks.len(), part.len());
            return Err(Error::input(format!("{given} buffers were given for {needed} chunks")));
        }
        let len = chunks.first().map_or(1, |chunk| chunk.as_ref().len());
        if let Some(odd) = chunks.iter().position(|chunk| chunk.as_ref().len() != len) {
            let has = chunks[odd].as_ref().len();
            return Err(Error::input(format!(
                "buffer {odd} has {has} bytes, and the first has {len}"
            )));
        }
        let mut store = self.store(part, 0..chunks.len(), len, wait)?;
        while let Some(mut slot) = store.next().await {
            slot.buffer.bytes_mut()?.copy_from_slice(chunks[slot.index].as_ref());
            store.commit(slot);
        }
        store.finish().await
    }

    /// Waits until all that was committed before is written, and durable on persistent tiers.
    ///
    /// It fails if a persistent tier is bypassed, or has missed a chunk since the last flush.
    /// Storing such a chunk again, or a hit on it, writes it. What a shared tier misses is only counted.
    pub async fn flush(&self) -> Result<()> {
        self.0.flush().await
    }

    /// Drops chunks for good. This host serves them from no tier any more, and their bytes are gone
    /// from its pool and its files, even those of a persistent tier that the config no longer names.
    /// Shared tiers keep their records for other hosts.
    ///
    /// It fails if a local tier cannot erase them now. That tier still serves none of them.
    pub async fn clear(&self, scope: Scope) -> Result<()> {
        self.0.clear(scope, false).await.map(drop)
    }

    /// As [`clear`](Self::clear), and removes the records from each shared tier that is not
    /// read-only. Every host that can reach such a tier drops its own copies within 10 seconds.
    pub async fn clear_shared(&self, scope: Scope) -> Result<()> {
        self.0.clear(scope, true).await.map(drop)
    }

    /// Keeps a prompt's chunks from eviction and from expiry in this host's own tiers, for `time` or
    /// else until it is unpinned or cleared. The pin outlasts a restart, and also holds for chunks
    /// that are stored later. Pinning a prompt again replaces its time.
    ///
    /// It fails if the pins of a tier would go over its `pin_limit`.
    pub async fn pin(&self, chain: &Chain, time: Option<Duration>) -> Result<PinStatus> {
        self.0.pin(chain, time).await
    }

    /// Ends the pin of this prompt, and says whether it had one. The chunks stay cached.
    pub async fn unpin(&self, chain: &Chain) -> Result<bool> {
        self.0.unpin(&pin_id(chain)).await
    }

    /// Brings the cached prefix of a prompt into RAM, and gives its length in chunks. It counts as no
    /// lookup and no hit.
    pub async fn prefetch(&self, chain: &Chain) -> Result<usize> {
        self.0.prefetch(chain).await
    }

    /// How far a prompt is cached, and why no further. It counts as no lookup and no use.
    pub async fn explain(&self, chain: &Chain) -> Result<Explanation> {
        self.0.explain(chain).await
    }

    /// Changes the capacity of the tier with this name, for as long as the cache runs.
    ///
    /// A shrink evicts in the policy's order and gives the memory or the disk space back. It takes
    /// no chunk that is leased or in use, and waits for those for as long as `timeout`. After that
    /// the result says what is still held, and the rest is freed when it is let go.
    ///
    /// It fails, with nothing changed, for a shared or bypassed tier, a backend that cannot resize,
    /// a capacity that the machine lacks or that holds no chunk, and during another resize of it.
    pub async fn resize(&self, tier: &str, capacity: u64, timeout: Duration) -> Result<Resized> {
        self.0.resize(tier, capacity, timeout).await
    }

    /// Reads every record but those of shared tiers, and drops those that fail the check.
    /// `progress` hears how many chunks are done, and of how many.
    pub async fn verify(&self, mut progress: impl FnMut(u64, u64) + Send) -> Result<Vec<Verified>> {
        self.0.verify(&mut progress).await
    }

    /// The counters now.
    pub async fn status(&self) -> Result<Status> {
        self.0.status().await
    }

    /// Flushes, closes the backends, and lets listeners hear the last events; a server's client
    /// only leaves. From then on lookups miss and stores fail, through every handle.
    pub async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager").finish_non_exhaustive()
    }
}

fn check_len(len: usize) -> Result<()> {
    match len {
        0 => Err(Error::input("a chunk of 0 bytes is empty")),
        1..=MAX_PAYLOAD => Ok(()),
        _ => Err(Error::input(format!(
            "a chunk of {len} bytes is over the limit of 1 GiB; use fewer tokens in a chunk"
        ))),
    }
}
