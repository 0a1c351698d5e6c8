//! What passes between a manager, its `peers` tier and that tier's mover.
//!
//! A `peers` tier stores nothing. It reads what other hosts hold, and serves them what its own
//! [`Host`] holds. So unlike any other backend, it calls its manager.

use std::{any::Any, net::TcpListener, sync::Arc};

use async_trait::async_trait;

use crate::{Header, Key, Record, Result};

/// Keeps something as it is until it drops.
pub type Guard = Box<dyn Any + Send + Sync>;

/// What a host says of a chunk's rank that it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The reader gets it from [`headers`](crate::Backend::headers).
    pub header: Header,
    /// The payload's length before any compression.
    pub len: usize,
}

/// The local tiers of a manager, as other hosts see them. It never asks another host.
#[async_trait]
pub trait Host: Send + Sync + 'static {
    /// What it holds under each key. It does no I/O.
    fn describe(&self, keys: &[Key]) -> Vec<Option<Holding>>;

    /// A record, with the lease on it. If too much is lent already, it waits only a moment.
    async fn lend(&self, key: Key) -> Option<(Record, Guard)>;

    /// Another host has looked up `chain`, and its hit needs these of this host's chunks.
    fn note_use(&self, chain: &[Key], used: &[Key]);

    /// Some keys that it holds, from `position` on, and the next position if there is one.
    fn list(&self, position: u32) -> (Vec<Key>, Option<u32>);

    /// Its list of the fleet's clears. Equal lists have equal bytes.
    fn clears(&self) -> Arc<[u8]>;

    /// Adds another host's list to its own, and erases what that takes.
    async fn merge_clears(&self, list: &[u8]) -> Result<()>;
}

/// The calls of a `peers` tier beyond those of a backend.
#[async_trait]
pub trait Peers: Send + Sync + 'static {
    /// Starts to answer other hosts. It is called once, before any other call.
    fn serve(&self, host: Arc<dyn Host>);

    /// The socket on which it listens, until it is closed.
    fn listener(&self) -> Option<Arc<TcpListener>> {
        None
    }

    /// A local tier has taken this key. It is called under the manager's lock.
    fn stored(&self, key: Key);

    /// Passes a lookup on to the hosts that hold the `used` chunks, in the background.
    fn report_use(&self, chain: &[Key], used: &[Key]);

    /// Has the host merge the fleet's lists of clears, and publishes its own.
    async fn exchange_clears(&self) -> Result<()>;

    /// Waits until every member has the host's list of clears. The error names those that lack it.
    async fn confirm_clears(&self) -> Result<()>;
}

/// Moves payloads between hosts in place of HTTP, for example over RDMA.
#[async_trait]
pub trait Mover: Send + Sync + 'static {
    /// What another host's mover needs to read from this one. It is the same until the process ends.
    fn metadata(&self) -> &[u8];

    /// Copies a payload to where other hosts can read it, and gives its address there. The place is
    /// reused once the guard drops. With `None` there is no room. It blocks for the copy.
    fn export(&self, payload: &[u8]) -> Option<(u64, Guard)>;

    /// Fills `into` from an address that the mover with this `metadata` has exported.
    ///
    /// The future may be dropped at any time, and nothing then writes to `into`. Without room for
    /// the transfer the error is [`Full`](crate::ErrorKind::Full).
    async fn fetch(&self, metadata: &[u8], address: u64, into: &mut [u8]) -> Result<()>;
}
