//! The connections to one server.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use kvrack_backend::{Error, ErrorKind, Result};
use redis::{Cmd, ConnectionAddr, Pipeline, Value, aio::MultiplexedConnection};
use tokio::time::{Instant, timeout_at};

use crate::{errors, login::Login, renewable::Renewable};

/// Which of a node's connections a request takes.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    /// The one that carries no payload, so that a lookup never waits behind one.
    Quick,
    /// The others, in turn.
    Bulk,
}

type Link = Renewable<MultiplexedConnection>;

pub(crate) struct Node {
    address: ConnectionAddr,
    login: Arc<Login>,
    quick: Link,
    bulk: Vec<Link>,
    turn: AtomicUsize,
}

impl Node {
    /// Each connection is made on first use.
    pub(crate) fn new(address: ConnectionAddr, login: Arc<Login>, connections: usize) -> Self {
        let bulk = (0..connections.max(1)).map(|_| Link::default()).collect();
        Self { address, login, quick: Link::default(), bulk, turn: AtomicUsize::new(0) }
    }

    pub(crate) fn address(&self) -> &ConnectionAddr {
        &self.address
    }

    /// Another server of the same cluster, reached in the same way. An empty host is this one's.
    pub(crate) fn peer(&self, host: &str, port: u16, connections: usize) -> Result<Self> {
        let mut address = self.address().clone();
        let (ConnectionAddr::Tcp(own_host, own_port)
        | ConnectionAddr::TcpTls { host: own_host, port: own_port, .. }) = &mut address
        else {
            return Err(
                self.blame(Error::config("a cluster needs TCP; name a host in options.url"))
            );
        };
        if !host.is_empty() {
            host.trim_matches(['[', ']']).clone_into(own_host);
        }
        *own_port = port;
        Ok(Self::new(address, self.login.clone(), connections))
    }

    /// One reply for each command. A refusal by the server is such a reply.
    pub(crate) async fn send(
        &self,
        traffic: Traffic,
        commands: &Pipeline,
        deadline: Instant,
    ) -> Result<Vec<Value>> {
        let link = match traffic {
            Traffic::Quick => &self.quick,
            Traffic::Bulk => {
                &self.bulk[self.turn.fetch_add(1, Ordering::Relaxed) % self.bulk.len()]
            }
        };
        let was_open = link.current().initialized();
        let mut replies = self.send_on(link, commands, deadline).await;
        // A connection that was closed while idle, as by a restart, shows it only now.
        if was_open && replies.as_ref().is_err_and(|error| error.kind() == ErrorKind::Io) {
            replies = self.send_on(link, commands, deadline).await;
        }
        replies.map_err(|error| self.blame(error))
    }

    /// The reply to a command that has no key.
    pub(crate) async fn ask(&self, command: &Cmd, deadline: Instant) -> Result<Value> {
        let mut commands = Pipeline::new();
        commands.add_command(command.clone());
        let reply =
            self.send(Traffic::Quick, &commands, deadline).await?.pop().unwrap_or(Value::Nil);
        match reply {
            Value::ServerError(error) => Err(self.blame(errors::explain(&error.into()))),
            reply => Ok(reply),
        }
    }

    pub(crate) async fn connect(&self) -> Result<MultiplexedConnection> {
        self.login.clone().connect(self.address.clone()).await
    }

    /// Each connection closes once the requests on it have ended.
    pub(crate) fn disconnect(&self) {
        self.bulk.iter().chain([&self.quick]).for_each(|link| link.discard(&link.current()));
    }

    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(self.address())
    }

    async fn send_on(
        &self,
        link: &Link,
        commands: &Pipeline,
        deadline: Instant,
    ) -> Result<Vec<Value>> {
        if Instant::now() >= deadline {
            return Err(errors::timed_out());
        }
        let attempt = link.current();
        let exchange = async {
            let mut connection = attempt.get_or_init(|| Box::pin(self.connect())).await.clone()?;
            let replies = connection.send_packed_commands(commands, 0, commands.len()).await;
            replies.map_err(|error| errors::explain(&error))
        };
        let replies =
            timeout_at(deadline, exchange).await.unwrap_or_else(|_| Err(errors::timed_out()));
        // A silent connection may be dead, and it holds what was queued on it. After a failover,
        // a new one may reach the new primary under the same name.
        let is_demoted = |reply: &Value| matches!(reply, Value::ServerError(error) if error.code() == "READONLY");
        if !replies.as_ref().is_ok_and(|replies| !replies.iter().any(is_demoted)) {
            link.discard(&attempt);
        }
        replies
    }
}
