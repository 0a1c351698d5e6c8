//! Learns whether a server stands alone, and which node of a cluster serves which slot.

use std::{collections::HashMap, sync::Arc};

use kvrack_backend::{Error, ErrorKind, Result};
use redis::{Value, cluster_routing::Slot, cmd};
use tokio::time::Instant;

use crate::{node::Node, request::parse};

pub(crate) struct Topology {
    /// In the order of their first slots.
    pub(crate) primaries: Vec<Arc<Node>>,
    /// Indexes into `primaries`, unless the server stands alone.
    owners: Option<HashMap<Slot, usize>>,
}

impl Topology {
    pub(crate) fn standalone(node: Arc<Node>) -> Self {
        Self { primaries: vec![node], owners: None }
    }

    /// The cluster as `node` sees it. Those of the `known` nodes that are in it keep their connections.
    pub(crate) async fn of_cluster(
        node: &Node,
        known: &[Arc<Node>],
        connections: usize,
        deadline: Instant,
    ) -> Result<Self> {
        let ranges: Vec<Value> = parse(node.ask(cmd("CLUSTER").arg("SLOTS"), deadline).await?)?;
        let mut ranges = ranges.into_iter().map(read_range).collect::<Result<Vec<_>>>()?;
        ranges.sort();
        let (mut addresses, mut owners) = (Vec::new(), HashMap::new());
        for (first, last, address) in ranges {
            let index = addresses.iter().position(|seen| *seen == address).unwrap_or_else(|| {
                addresses.push(address);
                addresses.len() - 1
            });
            owners.extend((first..=last).filter_map(Slot::new).map(|slot| (slot, index)));
        }
        let primary = |(host, port): &(String, u16)| {
            let new = node.peer(host, *port, connections.div_ceil(addresses.len()))?;
            let old = known.iter().find(|old| old.address() == new.address());
            Ok(old.cloned().unwrap_or_else(|| Arc::new(new)))
        };
        let primaries = addresses.iter().map(primary).collect::<Result<_>>()?;
        Ok(Self { primaries, owners: Some(owners) })
    }

    pub(crate) fn owner(&self, slot: Slot) -> Result<&Arc<Node>> {
        let index = self.owners.as_ref().map_or(Some(&0), |owners| owners.get(&slot));
        index
            .and_then(|index| self.primaries.get(*index))
            .ok_or_else(|| Error::new(ErrorKind::Io, "the cluster has slots that no node serves"))
    }
}

/// `HELLO` needs no permission, and tells a missing password too.
pub(crate) async fn is_cluster(node: &Node, deadline: Instant) -> Result<bool> {
    let mut facts: HashMap<String, Value> = parse(node.ask(cmd("HELLO").arg(2), deadline).await?)?;
    Ok(facts.remove("mode").map(parse::<String>).transpose()?.is_some_and(|mode| mode == "cluster"))
}

/// The first and last slot, and the primary's host and port. More may follow each in the reply.
fn read_range(range: Value) -> Result<(u16, u16, (String, u16))> {
    let start = |list, count| {
        parse::<Vec<Value>>(list).map(|list| Value::Array(list.into_iter().take(count).collect()))
    };
    let (first, last, primary): (u16, u16, Value) = parse(start(range, 3)?)?;
    let (host, port): (Option<String>, u16) = parse(start(primary, 2)?)?;
    Ok((first, last, (host.unwrap_or_default(), port)))
}
