//! Writes and reads one record, piece by piece.

use std::time::Duration;

use futures_util::future::join_all;
use kvrack_backend::{Error, ErrorKind, Found, Key, MAX_PAYLOAD, Read, Record, Result};
use redis::{Cmd, Value, cmd};
use tokio::{sync::SemaphorePermit, time::Instant};

use crate::{
    backend::{GRACE, Valkey},
    format::{Head, damaged},
    node::Traffic,
    request::{Request, found_head, parse, set, start_of, with_number},
};

/// How long after its deadline the pieces of a writer that died are kept.
const STAGING: Duration = Duration::from_secs(60);

/// What the transaction that ends a write has found.
struct Commit {
    /// The head that it replaced, whose pieces no other writer will hear of.
    replaced: Option<Head>,
    /// Whether every new piece was still there.
    is_whole: bool,
}

impl Valkey {
    pub(crate) async fn write(&self, record: Record, deadline: Instant) -> Result<()> {
        let (key, payload) = (record.key, record.payload.bytes()?);
        if !(1..=MAX_PAYLOAD).contains(&payload.len()) {
            return Err(Error::input(format!("record {key}: a payload has 1 byte to 1 GiB")));
        }
        let head = Head::new(record.header, payload.len(), self.piece_size);
        let (first, rest) = payload.split_at(head.stride);
        let pieces = self.names.pieces(&key, &head);
        let staged = pieces.iter().zip(rest.chunks(head.stride));
        let staged = join_all(staged.map(|(name, piece)| self.stage(name, piece, deadline))).await;
        let committed = match staged.into_iter().collect() {
            Ok(()) => self.commit(&key, &head, first, &pieces, deadline).await,
            Err(error) => Err(error),
        };
        let orphans = match &committed {
            // A commit that was sent twice has replaced itself.
            Ok(Commit { replaced: Some(old), .. }) if old.stamp != head.stamp => {
                self.names.pieces(&key, old)
            }
            Ok(_) => Vec::new(),
            Err(_) => pieces,
        };
        if !orphans.is_empty() {
            let unlink = Request::on("UNLINK", &orphans);
            if let Err(error) = self.router.one(Traffic::Quick, unlink, deadline + GRACE).await {
                tracing::debug!("record {key}: unused pieces stay behind: {error}");
            }
        }
        if committed?.is_whole {
            return Ok(());
        }
        // What is left can never hit, and under a volatile policy it would never be evicted.
        self.remove_by(&[key], deadline + GRACE).await;
        Err(Error::new(
            ErrorKind::Full,
            "the server evicted part of a chunk while it was being written; set its \
             maxmemory-policy to allkeys-lru, or raise its maxmemory",
        ))
    }

    pub(crate) async fn read(&self, mut read: Read, deadline: Instant) -> Result<Option<Found>> {
        let key = read.key;
        let Some((value, permit)) =
            self.fetch(self.names.head(&key), read.into.len(), deadline).await?
        else {
            return Ok(None);
        };
        let (head, piece) = Head::decode(&key, &value)?;
        read.check_fits(head.len)?;
        let (first, rest) = read.into.bytes_mut()?[..head.len].split_at_mut(head.stride);
        fill(&key, first, piece)?;
        drop((value, permit));

        let pieces = self.names.pieces(&key, &head).into_iter().zip(rest.chunks_mut(head.stride));
        let found =
            join_all(pieces.map(|(name, into)| self.read_piece(&key, name, into, deadline))).await;
        let is_whole = !found.into_iter().collect::<Result<Vec<_>>>()?.contains(&false);
        Ok(is_whole.then_some(Found { header: head.header, buffer: read.into, len: head.len }))
    }

    /// A piece expires unless its head follows.
    async fn stage(&self, name: &str, piece: &[u8], deadline: Instant) -> Result<()> {
        let _permit = self.writes.admit(piece.len(), deadline).await?;
        let command = set(name, &[piece], Some((self.timeout + STAGING).as_millis() as u64))?;
        self.router.one(Traffic::Bulk, Request::one(name, command), deadline).await.map(drop)
    }

    /// In one transaction, sets the head, gives the pieces its lifetime, and counts them.
    async fn commit(
        &self,
        key: &Key,
        head: &Head,
        first: &[u8],
        pieces: &[String],
        deadline: Instant,
    ) -> Result<Commit> {
        let _permit = self.writes.admit(first.len(), deadline).await?;
        let name = self.names.head(key);
        let swap = [start_of(&name), set(&name, &[&head.encode(), first], self.lifetime)?];
        // PERSIST's own answer would not do: it is 0 too if the commit is sent twice.
        let count = (!pieces.is_empty()).then(|| cmd("TOUCH").arg(pieces).clone());
        let commands =
            swap.into_iter().chain(pieces.iter().map(|piece| self.keep(piece))).chain(count);
        let replies =
            self.router.one(Traffic::Bulk, Request::transaction(&name, commands), deadline).await?;
        let counted = replies.as_sequence().and_then(<[_]>::last);
        let is_whole = pieces.is_empty() || counted == Some(&Value::Int(pieces.len() as i64));
        Ok(Commit { replaced: found_head(key, replies), is_whole })
    }

    /// The command that gives a name the tier's lifetime.
    pub(crate) fn keep(&self, name: &str) -> Cmd {
        match self.lifetime {
            Some(lifetime) => with_number("PEXPIRE", name, lifetime),
            None => cmd("PERSIST").arg(name).clone(),
        }
    }

    async fn read_piece(
        &self,
        key: &Key,
        name: String,
        into: &mut [u8],
        deadline: Instant,
    ) -> Result<bool> {
        match self.fetch(name, into.len(), deadline).await? {
            Some((piece, _permit)) => fill(key, into, &piece).map(|()| true),
            None => Ok(false),
        }
    }

    /// A value of about `len` bytes, and its room in the window.
    async fn fetch(
        &self,
        name: String,
        len: usize,
        deadline: Instant,
    ) -> Result<Option<(Vec<u8>, SemaphorePermit<'_>)>> {
        let permit = self.reads.admit(len, deadline).await?;
        match self.router.one(Traffic::Bulk, Request::on("GET", &[name]), deadline).await? {
            Value::Nil => Ok(None),
            value => Ok(Some((parse(value)?, permit))),
        }
    }
}

fn fill(key: &Key, into: &mut [u8], piece: &[u8]) -> Result<()> {
    if into.len() != piece.len() {
        return Err(damaged(key, "a piece has the wrong length"));
    }
    into.copy_from_slice(piece);
    Ok(())
}
