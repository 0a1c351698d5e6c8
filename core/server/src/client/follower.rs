//! Reads a server's stores and removals, over a connection that does nothing else.

use std::path::Path;

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_manager::service::Notice;

use super::dial::{Greeted, reach};
use crate::protocol::{Reply, Request};

/// The number of its only exchange.
const EXCHANGE: u64 = 1;

/// The server sends nothing ahead of need, so one that is not read costs it nothing.
///
/// It does not reconnect, since another server has other contents and other sequence numbers.
pub struct Follower {
    server: Greeted,
    snapshot: bool,
}

impl Follower {
    /// Joins the server at `socket`. With `snapshot`, one comes first and another after each loss.
    pub async fn connect(socket: &Path, snapshot: bool) -> Result<Self> {
        Ok(Self { server: reach(socket).await?, snapshot })
    }

    /// The next notices, whenever there are any.
    pub async fn next(&mut self) -> Result<Vec<Notice>> {
        self.server.outbox.send(EXCHANGE, &Request::Events { snapshot: self.snapshot });
        while let Some(message) = self.server.inbox.next().await? {
            match message.body {
                Ok(Reply::Events { events }) => return Ok(events),
                Ok(Reply::Error(failure)) => return Err(failure.into()),
                Err(unknown) if message.id == EXCHANGE => return Err(unknown),
                // News of the pool.
                _ => {}
            }
        }
        Err(Error::new(ErrorKind::Io, "the server has stopped"))
    }
}
