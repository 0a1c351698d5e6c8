//! Learns whether a server stands alone, and which node of a cluster serves which slot.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use kvrack_backend::{Error, ErrorKind, Result};
use redis::{ConnectionAddr, Value, cluster_routing::Slot, cmd};
use tokio::time::Instant;

use crate::{errors, node::Node, request::parse};

/// A host and a port, as the cluster gives them in a redirect.
type Endpoint = (String, u16);

pub(crate) struct Topology {
    /// In the order of their first slots.
    pub(crate) primaries: Vec<Arc<Node>>,
    /// A cluster's primaries and replicas.
    pub(crate) members: HashMap<Endpoint, Arc<Node>>,
    /// Indexes into `primaries`, unless the server stands alone.
    owners: Option<HashMap<Slot, usize>>,
}

impl Topology {
    pub(crate) fn standalone(node: Arc<Node>) -> Self {
        Self { primaries: vec![node], members: HashMap::new(), owners: None }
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
        if ranges.is_empty() {
            // It was reset, or has not joined yet.
            return Err(node.blame(Error::new(ErrorKind::Io, "the node knows of no slots")));
        }
        ranges.sort_by_key(|range| range.first);
        let (mut endpoints, mut owners) = (Vec::new(), HashMap::new());
        for Range { first, last, primary: Member { endpoint, .. }, .. } in &ranges {
            let index = endpoints.iter().position(|seen| *seen == endpoint).unwrap_or_else(|| {
                endpoints.push(endpoint);
                endpoints.len() - 1
            });
            owners.extend((*first..=*last).filter_map(Slot::new).map(|slot| (slot, index)));
        }
        // A certificate seldom names an IP address.
        let is_tls = matches!(node.address(), ConnectionAddr::TcpTls { .. });
        let mut members = HashMap::new();
        for Member { endpoint, hostname } in
            ranges.iter().flat_map(|range| range.replicas.iter().chain([&range.primary]))
        {
            if !members.contains_key(endpoint) {
                let host = hostname.as_ref().filter(|_| is_tls).unwrap_or(&endpoint.0);
                let new = node.peer(host, endpoint.1, connections.div_ceil(endpoints.len()))?;
                let old = known.iter().find(|old| old.address() == new.address());
                members.insert(endpoint.clone(), old.cloned().unwrap_or_else(|| Arc::new(new)));
            }
        }
        let primaries = endpoints.iter().filter_map(|it| members.get(*it).cloned()).collect();
        Ok(Self { primaries, members, owners: Some(owners) })
    }

    /// Changes with the primaries' addresses, and with their order.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.primaries.iter().for_each(|node| node.address().to_string().hash(&mut hasher));
        hasher.finish()
    }

    pub(crate) fn owner(&self, slot: Slot) -> Result<&Arc<Node>> {
        let index = self.owners.as_ref().map_or(Some(&0), |owners| owners.get(&slot));
        index
            .and_then(|index| self.primaries.get(*index))
            .ok_or_else(|| Error::new(ErrorKind::Io, "the cluster has slots that no node serves"))
    }
}

pub(crate) async fn is_cluster(node: &Node, deadline: Instant) -> Result<bool> {
    match mode(node, deadline).await?.as_str() {
        "sentinel" => Err(node.blame(errors::sentinel())),
        mode => Ok(mode == "cluster"),
    }
}

/// `standalone`, `cluster` or `sentinel`. `HELLO` needs no permission, and tells a missing password
/// too.
pub(crate) async fn mode(node: &Node, deadline: Instant) -> Result<String> {
    let mut facts: HashMap<String, Value> = parse(node.ask(cmd("HELLO").arg(2), deadline).await?)?;
    Ok(facts.remove("mode").map(parse).transpose()?.unwrap_or_default())
}

struct Range {
    first: u16,
    last: u16,
    primary: Member,
    replicas: Vec<Member>,
}

struct Member {
    endpoint: Endpoint,
    /// Its `cluster-announce-hostname`, unless that is the endpoint's host.
    hostname: Option<String>,
}

fn read_range(range: Value) -> Result<Range> {
    let mut fields = parse::<Vec<Value>>(range)?.into_iter();
    let mut next = || fields.next().unwrap_or(Value::Nil);
    let (first, last, primary) = (parse(next())?, parse(next())?, read_member(next())?);
    Ok(Range { first, last, primary, replicas: fields.map(read_member).collect::<Result<_>>()? })
}

/// A host, a port, an id and metadata. More may follow.
fn read_member(member: Value) -> Result<Member> {
    let mut fields = parse::<Vec<Value>>(member)?.into_iter();
    let mut next = || fields.next().unwrap_or(Value::Nil);
    let (host, port): (Option<String>, u16) = (parse(next())?, parse(next())?);
    let metadata = fields.nth(1).and_then(|it| parse::<HashMap<String, Value>>(it).ok());
    let hostname = metadata.and_then(|mut it| parse::<String>(it.remove("hostname")?).ok());
    let endpoint = (host.unwrap_or_default(), port);
    Ok(Member { endpoint, hostname: hostname.filter(|name| !name.is_empty()) })
}
