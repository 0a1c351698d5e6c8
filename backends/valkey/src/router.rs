//! Takes each request to the server that has its keys.
//!
//! The client's own cluster connection takes a pipeline for one slot only. Here a batch is one
//! pipeline to each node, whatever its slots.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_lock::Mutex;
use redis::Value;
use tokio::time::{Instant, timeout_at};

use crate::{
    batch::Batch,
    config::Config,
    errors,
    node::{Node, Traffic},
    renewable::{Attempt, Renewable},
    request::Request,
    topology::{self, Topology},
};

const MAX_REDIRECTS: usize = 4;
/// How many of a cluster's known nodes are asked for its topology, beside those of the config.
const INFORMANTS: usize = 3;

#[derive(Default)]
pub(crate) struct Router {
    seeds: Vec<Arc<Node>>,
    /// The nodes of the last topology, and those that slots were seen to move to.
    known: Mutex<Vec<Arc<Node>>>,
    /// Those that have answered `CLUSTERDOWN` since the last discovery, and may be cut off.
    suspected: Mutex<Vec<Arc<Node>>>,
    topology: Renewable<Arc<Topology>>,
    cluster: Option<bool>,
    connections: usize,
    closed: AtomicBool,
}

impl Router {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let Config { cluster, connections, .. } = *config;
        let mut seeds = Vec::new();
        for address in &config.addresses {
            // A file that is wrong stops start-up, also while the server is down.
            config.login.client(address.clone())?;
            seeds.push(Arc::new(Node::new(address.clone(), config.login.clone(), connections)));
        }
        Ok(Self { seeds, cluster, connections, ..Self::default() })
    }

    pub(crate) async fn one(
        &self,
        traffic: Traffic,
        request: Request,
        deadline: Instant,
    ) -> Result<Value> {
        self.run(traffic, &[request], deadline).await.pop().unwrap_or(Ok(Value::Nil))
    }

    /// One result for each request, after one round trip to each node, all at once.
    pub(crate) async fn run(
        &self,
        traffic: Traffic,
        requests: &[Request],
        deadline: Instant,
    ) -> Vec<Result<Value>> {
        let unsettled = Error::new(ErrorKind::Io, "the cluster keeps moving the key's slot");
        let mut results = vec![Err(unsettled); requests.len()];
        let mut pending: Vec<(usize, Option<Arc<Node>>)> =
            (0..requests.len()).map(|at| (at, None)).collect();
        for _ in 0..=MAX_REDIRECTS {
            if pending.is_empty() {
                break;
            }
            let attempt = self.topology.current();
            let topology = self.resolve(&attempt, deadline).await;
            let (mut batches, mut is_stale) = (Vec::<Batch>::new(), false);
            for (at, asked) in pending.drain(..) {
                let owner =
                    || topology.as_ref().map_err(Error::clone)?.owner(requests[at].slot).cloned();
                let is_asked = asked.is_some();
                match asked.map_or_else(owner, Ok) {
                    Ok(node) => Batch::add(&mut batches, node, at, is_asked),
                    Err(error) => (results[at], is_stale) = (Err(error), true),
                }
            }
            let answers =
                join_all(batches.iter().map(|batch| batch.send(traffic, requests, deadline))).await;
            for (Batch { node, members }, answer) in batches.iter().zip(answers) {
                let outcomes = answer.unwrap_or_else(|error| {
                    members.iter().for_each(|(at, _)| results[*at] = Err(error.clone()));
                    // Another node may have taken over from this one.
                    is_stale = true;
                    Vec::new()
                });
                for (&(at, _), outcome) in members.iter().zip(outcomes) {
                    match outcome {
                        Ok(reply) => results[at] = Ok(reply),
                        Err(error) if error.code() == Some("MOVED") => {
                            is_stale = true;
                            pending.push((at, None));
                        }
                        Err(error) if error.code() == Some("ASK") => {
                            let topology = topology.as_deref().ok();
                            pending.push((at, self.importer(node, topology, error.detail())));
                        }
                        Err(error) => {
                            if error.code() == Some("CLUSTERDOWN") {
                                is_stale = true;
                                self.suspect(node);
                            }
                            results[at] = Err(node.blame(errors::explain(&error)));
                        }
                    }
                }
            }
            if is_stale {
                self.topology.discard(&attempt);
            }
        }
        results
    }

    /// The topology, learnt anew if `is_fresh`.
    pub(crate) async fn topology(
        &self,
        is_fresh: bool,
        deadline: Instant,
    ) -> Result<Arc<Topology>> {
        if is_fresh {
            self.topology.discard(&self.topology.current());
        }
        self.resolve(&self.topology.current(), deadline).await
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.seeds.iter().chain(self.known.lock().iter()).for_each(|node| node.disconnect());
    }

    async fn resolve(
        &self,
        attempt: &Attempt<Arc<Topology>>,
        deadline: Instant,
    ) -> Result<Arc<Topology>> {
        if self.closed.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Closed, "the backend is closed"));
        }
        let learnt = attempt.get_or_init(|| Box::pin(self.discover(deadline)));
        let learnt = timeout_at(deadline, learnt).await.map_err(|_| errors::timed_out())?;
        learnt.clone().inspect_err(|_| self.topology.discard(attempt))
    }

    fn suspect(&self, node: &Arc<Node>) {
        let mut suspected = self.suspected.lock();
        if !suspected.iter().any(|it| Arc::ptr_eq(it, node)) {
            suspected.push(node.clone());
        }
    }

    async fn discover(&self, deadline: Instant) -> Result<Arc<Topology>> {
        let mut known = self.known.lock().clone();
        fastrand::shuffle(&mut known);
        let suspected = mem::take(&mut *self.suspected.lock());
        if !suspected.is_empty() {
            // No seed, since it can be a suspected node under another name.
            let others =
                known.iter().filter(|node| !suspected.iter().any(|it| Arc::ptr_eq(it, node)));
            let others = others.take(INFORMANTS).collect();
            if let Ok(topology) = self.ask_around(others, &known, deadline).await {
                return Ok(topology);
            }
        }
        let informants = self.seeds.iter().chain(known.iter().take(INFORMANTS)).collect();
        self.ask_around(informants, &known, deadline).await
    }

    /// Believes the first node that answers, so that a dead one delays nothing.
    async fn ask_around(
        &self,
        informants: Vec<&Arc<Node>>,
        known: &[Arc<Node>],
        deadline: Instant,
    ) -> Result<Arc<Topology>> {
        let mut answers = FuturesUnordered::new();
        for node in informants {
            answers.push(self.learn_from(node, known, deadline));
        }
        let mut failure = errors::timed_out();
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(topology) => return Ok(Arc::new(topology)),
                Err(error) if failure.kind() != ErrorKind::Config => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    async fn learn_from(
        &self,
        node: &Arc<Node>,
        known: &[Arc<Node>],
        deadline: Instant,
    ) -> Result<Topology> {
        let mismatch = match (topology::is_cluster(node, deadline).await?, self.cluster) {
            (true, Some(false)) => "the server is part of a cluster; remove options.cluster",
            (false, Some(true)) => "the server is not part of a cluster; remove options.cluster",
            (false, _) if self.seeds.len() > 1 => {
                "the server is not part of a cluster; give only its own URL as options.url"
            }
            (false, _) => return Ok(Topology::standalone(node.clone())),
            (true, _) => {
                let topology =
                    Topology::of_cluster(node, known, self.connections, deadline).await?;
                *self.known.lock() = topology.members.values().cloned().collect();
                return Ok(topology);
            }
        };
        Err(node.blame(Error::config(mismatch)))
    }

    /// The node that an `ASK` from `node` names, as `SLOT HOST:PORT`.
    fn importer(
        &self,
        node: &Node,
        topology: Option<&Topology>,
        detail: Option<&str>,
    ) -> Option<Arc<Node>> {
        let (host, port) = detail?.split_once(' ')?.1.rsplit_once(':')?;
        let port = port.parse().ok()?;
        // Under TLS it may go by a name that a redirect does not give.
        if let Some(member) = topology.and_then(|it| it.members.get(&(host.to_owned(), port))) {
            return Some(member.clone());
        }
        let new = Arc::new(node.peer(host, port, 1).ok()?);
        let mut known = self.known.lock();
        known.iter().find(|old| old.address() == new.address()).cloned().or_else(|| {
            known.push(new.clone());
            Some(new)
        })
    }
}
