//! The messages. Old clients must keep working, so none is ever renamed or removed, and a field
//! that is added has a default. A new reply, kind of event or form of a chain needs a new version,
//! and goes only to a peer that has agreed on that, unless it answers a request that is new too.
//!
//! A client opens an exchange by sending a request under a new number, and [ends](Request::End) it
//! when it has no more use for it. Replies carry that number, and come in any order.

mod channel;
mod inbox;
mod orders;
mod outbox;

use std::{
    ops::{Range, RangeInclusive},
    time::Duration,
};

pub(crate) use channel::Channel;
pub(crate) use inbox::{Inbox, Message};
use kvrack_backend::{Error, ErrorKind};
use kvrack_manager::{
    Explanation, PinStatus, Resized, Scope, Verified, Wait,
    service::{Notice, Owner, Source},
};
pub use orders::Reloaded;
pub(crate) use orders::{Offer, Order, Step, TAKE_OVER_VERSION};
pub(crate) use outbox::Outbox;
use serde::{Deserialize, Serialize};

use crate::report::{About, Fields, Report};

/// This release of kvrack. It is for people, and [`VERSIONS`] for peers.
pub(crate) const RELEASE: &str = env!("CARGO_PKG_VERSION");
pub(crate) const VERSIONS: RangeInclusive<u32> = 1..=1;
const MAX_MESSAGE: usize = 128 << 20;
/// The lengths of a message's JSON and of the bytes after it, as little-endian `u32`s.
const HEADER: usize = 8;

/// The number of the messages that belong to no exchange.
pub(crate) const NO_EXCHANGE: u64 = 0;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    id: u64,
    body: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Comes first, with a descriptor that turns readable once the process can touch no grant.
    Hello {
        min_version: u32,
        max_version: u32,
    },
    Ping {},
    /// A chain follows the JSON of this and the next two.
    Lookup {
        /// The client's NUMA node, here and in the next two.
        #[serde(default)]
        node: Option<u32>,
    },
    Claim {
        chunks: Range<usize>,
        is_use: bool,
        #[serde(default)]
        is_uncounted: bool,
        #[serde(default)]
        skips_shared_tiers: bool,
        #[serde(default)]
        node: Option<u32>,
    },
    /// Has no reply. A refusal is the reply to `Finish`.
    Store {
        chunks: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
        #[serde(default)]
        node: Option<u32>,
    },
    /// Has no reply.
    Load {
        lease: u64,
        chunks: Range<usize>,
    },
    /// Asks a load or a store for grants. If it is `ahead` of need, it waits for no memory.
    Next {
        ahead: bool,
        /// How many of its chunks a GPU is copying, if it would start on the next one at once.
        #[serde(default)]
        in_flight: usize,
    },
    Finish {},
    /// Asks for some of the segments that the client lacks, ahead of any grant in them.
    Segments {
        chunk_bytes: usize,
    },
    Flush {},
    Clear {
        scope: Scope,
        shared: bool,
    },
    Resize {
        tier: String,
        capacity: u64,
        patience_ms: u64,
    },
    Verify {},
    /// A chain follows the JSON of this and the next two.
    Pin {
        for_ms: Option<u64>,
    },
    Prefetch {},
    Explain {},
    Unpin {
        id: String,
    },
    Namespaces {
        model: String,
    },
    Status {},
    /// Opens a feed, or asks the open one for its next batch.
    Events {
        snapshot: bool,
    },
    /// A chain follows, for its namespace.
    Generation {},
    /// Asks a server that an engine has started to flush and exit. Any other refuses.
    GiveWay {},
    /// Ends a grant by publishing what it holds. Neither this nor any below has a reply.
    Commit {
        grant: u64,
    },
    Release {
        grant: u64,
    },
    End {},
    /// Counts tokens that uncounted claims have supplied.
    Loaded {
        tokens: u64,
        #[serde(default)]
        owner: Option<Owner>,
    },
    /// An engine has answered a request. The last key of its lookup follows the JSON.
    Completed {
        prompt_tokens: u32,
        output_tokens: u32,
    },
    /// Names a namespace that the client uses, for reports.
    Describe {
        fields: Fields,
    },
    /// The client has let go of a segment that has retired. Or it could not map this one, and the
    /// next grant in it must bring it again.
    Unmapped {
        segment: u64,
    },
    /// The client touches no grant any more, not even one that is on its way.
    Goodbye {},
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Welcome(Welcome),
    Done {
        /// How many a clear has taken.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        chunks: Option<u64>,
        /// What a clear has to say.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        notes: Vec<String>,
    },
    Leased {
        chunks: usize,
        /// Only for a lookup.
        #[serde(default)]
        sources: Vec<Source>,
    },
    /// After the `last`, there are no more to ask for.
    Granted {
        grants: Vec<Grant>,
        last: bool,
    },
    Accepted {
        chunks: usize,
    },
    Progress {
        done: u64,
        total: u64,
    },
    Verified {
        tiers: Vec<Verified>,
    },
    Generation {
        cleared: u64,
    },
    Events {
        events: Vec<Notice>,
    },
    Resized(Resized),
    Pinned(PinStatus),
    Unpinned {
        was_pinned: bool,
    },
    Prefetched {
        chunks: usize,
    },
    Explained(Explanation),
    Namespaces {
        fields: Vec<Fields>,
    },
    Status(Box<Report>),
    Error(Failure),
    /// Comes with the segment's file, when it is asked for or before the first grant in it.
    Segment {
        segment: u64,
    },
    Retired {
        segment: u64,
    },
    /// The pool has a new capacity.
    Pool {
        bytes: u64,
    },
}

impl Reply {
    pub(crate) const DONE: Self = Self::Done { chunks: None, notes: Vec::new() };
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub(crate) version: u32,
    pub(crate) epoch: u64,
    pub(crate) pool_bytes: u64,
    /// The longest that the server takes over a `Next`.
    pub(crate) patience_ms: u64,
    pub(crate) server: About,
    /// Comparable only within one version of kvrack.
    #[serde(default)]
    pub(crate) config_digest: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) id: u64,
    /// The chunk's position in its chain.
    pub(crate) index: usize,
    pub(crate) segment: u64,
    pub(crate) offset: u64,
    pub(crate) len: usize,
}

/// An [`Error`]. Its kind is text, so that a client can read one that it does not know.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: String,
    message: String,
    retryable: bool,
}

const KINDS: [(ErrorKind, &str); 9] = [
    (ErrorKind::Config, "config"),
    (ErrorKind::Input, "input"),
    (ErrorKind::Incompatible, "incompatible"),
    (ErrorKind::Unsupported, "unsupported"),
    (ErrorKind::Full, "full"),
    (ErrorKind::Damaged, "damaged"),
    (ErrorKind::Timeout, "timeout"),
    (ErrorKind::Io, "io"),
    (ErrorKind::Closed, "closed"),
];

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Self::Error(error.into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let name = KINDS.iter().find(|(kind, _)| *kind == error.kind());
        let kind = name.map_or("internal", |(_, name)| name).to_owned();
        Self { kind, message: error.to_string(), retryable: error.is_retryable() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = KINDS.iter().find(|(_, name)| *name == failure.kind);
        Self::new(kind.map_or(ErrorKind::Internal, |(kind, _)| *kind), failure.message)
            .with_retryable(failure.retryable)
    }
}

pub(crate) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The error for two sides that have no version in common.
pub(crate) fn mismatch(client: &RangeInclusive<u32>, server: &RangeInclusive<u32>) -> Error {
    let older = if client.end() < server.start() { "client" } else { "server" };
    let message = format!(
        "the client speaks versions {} to {} of the protocol, and the server {} to {}; \
         upgrade the {older}",
        client.start(),
        client.end(),
        server.start(),
        server.end()
    );
    Error::new(ErrorKind::Incompatible, message)
}

fn oversize(len: usize) -> Error {
    Error::input(format!("a message of {len} bytes is over the limit of 128 MiB"))
}
