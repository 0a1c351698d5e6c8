//! Tries at start what the backend will need, so that a mistake stops start-up and an outage does not.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use redis::{InfoDict, cmd};
use tokio::time::Instant;

use crate::{
    config::Config,
    errors,
    node::{Node, Traffic},
    request::{Request, parse, set, start_of, with_number},
    router::Router,
    topology,
};

const PATIENCE: Duration = Duration::from_secs(3);
const SENTINEL_PATIENCE: Duration = Duration::from_secs(1);

/// What the operator should know, if anything.
pub(crate) async fn run(
    router: &Router,
    config: &Config,
    read_only: bool,
) -> Result<Option<String>> {
    match probe(router, config, read_only, Instant::now() + PATIENCE).await {
        // The manager finds an outage by itself, warns of it, and sees it end.
        Err(error) if error.kind() != ErrorKind::Config => Ok(None),
        Err(error) => Err(find_sentinel(config).await.unwrap_or(error)),
        notice => notice,
    }
}

/// A Sentinel refuses its primary's password and database before it says what it is.
async fn find_sentinel(config: &Config) -> Option<Error> {
    let node = Node::new(config.addresses.first()?.clone(), Arc::new(config.login.anonymous()), 1);
    let mode = topology::mode(&node, Instant::now() + SENTINEL_PATIENCE).await.ok()?;
    (mode == "sentinel").then(|| node.blame(errors::sentinel()))
}

async fn probe(
    router: &Router,
    config: &Config,
    read_only: bool,
    deadline: Instant,
) -> Result<Option<String>> {
    let topology = router.topology(false, deadline).await?;
    let name = config.names.other(&format!("v1:probe:{:016x}", fastrand::u64(..)));
    let on_name = |verb: &str| cmd(verb).arg(&name).clone();
    let reads = [on_name("GET"), on_name("TOUCH"), start_of(&name), cmd("SCAN").arg(0).clone()];
    let mut requests = Vec::from(reads.map(|command| Request::one(&name, command)));
    if !read_only {
        let (set, expire) = (set(&name, &[b"?"], Some(1000))?, with_number("PEXPIRE", &name, 1000));
        requests.push(Request::transaction(
            &name,
            [set, on_name("PERSIST"), expire, on_name("UNLINK")],
        ));
    }
    for result in router.run(Traffic::Quick, &requests, deadline).await {
        // A full server still serves reads, and the notice below says why it is full.
        result
            .map(drop)
            .or_else(|error| if error.kind() == ErrorKind::Full { Ok(()) } else { Err(error) })?;
    }
    if read_only {
        return Ok(None);
    }
    for node in &topology.primaries {
        if let Some(notice) = size_notice(node, config.expiry.is_some(), deadline).await {
            return Ok(Some(notice));
        }
    }
    Ok(None)
}

/// A notice if the server would grow for ever, or refuse chunks. Without `INFO`, nobody knows.
async fn size_notice(node: &Node, expires: bool, deadline: Instant) -> Option<String> {
    let memory: InfoDict = parse(node.ask(cmd("INFO").arg("memory"), deadline).await.ok()?).ok()?;
    let (limit, policy): (u64, String) =
        (memory.get("maxmemory")?, memory.get("maxmemory_policy")?);
    let address = node.address();
    if limit == 0 {
        return (!expires).then(|| {
            format!(
                "{address} has no maxmemory, so it will grow without bound; set its maxmemory \
                 with the policy allkeys-lru, or set options.expiry"
            )
        });
    }
    // A volatile policy evicts only keys that have an expiry.
    let is_volatile = policy.starts_with("volatile");
    if policy.starts_with("allkeys") || is_volatile && expires {
        return None;
    }
    let other_fix = if is_volatile { ", or set options.expiry" } else { "" };
    Some(format!(
        "{address} has the maxmemory-policy {policy}, so once full it will refuse new chunks; set \
         the policy to allkeys-lru{other_fix}"
    ))
}
