//! The bare client, for `kvrack bench remote` to measure the backend against.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures_util::future::try_join_all;
use kvrack_backend::{Buffer, Error, Result, Settings};
use redis::{Cmd, FromRedisValue, aio::MultiplexedConnection, cluster_routing::Slot, cmd};
use tokio::time::Instant;

use crate::{config::Config, errors, format::Names, router::Router, topology::Topology};

/// One plain command for each call, over as many connections as the backend has for payloads.
pub struct Baseline {
    names: Names,
    topology: Arc<Topology>,
    /// Those of each primary.
    connections: Vec<Vec<MultiplexedConnection>>,
    turn: AtomicUsize,
}

impl Baseline {
    /// Connects to the tier's servers.
    pub async fn open(settings: &Settings) -> Result<Self> {
        let config = Config::read(settings)?;
        let topology =
            Router::new(&config)?.topology(false, Instant::now() + settings.timeout).await?;
        let mut connections = Vec::new();
        for node in &topology.primaries {
            let count = config.connections.div_ceil(topology.primaries.len());
            connections.push(try_join_all((0..count).map(|_| node.connect())).await?);
        }
        Ok(Self { names: config.names, topology, connections, turn: AtomicUsize::new(0) })
    }

    /// `SET`.
    pub async fn put(&self, name: &str, data: Buffer) -> Result<()> {
        let name = self.names.other(name);
        self.query(&name, cmd("SET").arg(&name).arg(data.bytes()?)).await
    }

    /// `GET`, of a value that is exactly as long as `into`.
    pub async fn get(&self, name: &str, into: &mut [u8]) -> Result<()> {
        let name = self.names.other(name);
        let value: Vec<u8> = self.query(&name, cmd("GET").arg(&name)).await?;
        if value.len() != into.len() {
            return Err(Error::input(format!(
                "{name} has {} bytes, not {}",
                value.len(),
                into.len()
            )));
        }
        into.copy_from_slice(&value);
        Ok(())
    }

    /// `UNLINK`.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let name = self.names.other(name);
        self.query(&name, cmd("UNLINK").arg(&name)).await
    }

    async fn query<T: FromRedisValue>(&self, name: &str, command: &Cmd) -> Result<T> {
        let owner = self.topology.owner(Slot::for_key(name))?;
        let at = self.topology.primaries.iter().position(|node| Arc::ptr_eq(node, owner));
        let (own, turn) =
            (&self.connections[at.unwrap_or(0)], self.turn.fetch_add(1, Ordering::Relaxed));
        command
            .query_async(&mut own[turn % own.len()].clone())
            .await
            .map_err(|error| errors::explain(&error))
    }
}
