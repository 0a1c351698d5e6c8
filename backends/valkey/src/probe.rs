//! Tries at start what the backend will need, so that a mistake stops start-up and an outage does not.

use std::time::Duration;

use kvrack_backend::{ErrorKind, Result};
use redis::{InfoDict, cmd};
use tokio::time::Instant;

use crate::{
    config::Config,
    node::{Node, Traffic},
    request::{Request, parse, set, start_of, with_number},
    router::Router,
};

const PATIENCE: Duration = Duration::from_secs(3);

/// What the operator should know, if anything.
pub(crate) async fn run(
    router: &Router,
    config: &Config,
    read_only: bool,
) -> Result<Option<String>> {
    match probe(router, config, read_only, Instant::now() + PATIENCE).await {
        // The manager finds an outage by itself, warns of it, and sees it end.
        Err(error) if error.kind() != ErrorKind::Config => Ok(None),
        result => result,
    }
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
    if read_only || config.expiry.is_some() {
        return Ok(None);
    }
    for node in &topology.primaries {
        if let Some(notice) = unbounded(node, deadline).await {
            return Ok(Some(notice));
        }
    }
    Ok(None)
}

/// A notice if the server would never evict a key that has no expiry. Without `INFO`, nobody knows.
async fn unbounded(node: &Node, deadline: Instant) -> Option<String> {
    let memory: InfoDict = parse(node.ask(cmd("INFO").arg("memory"), deadline).await.ok()?).ok()?;
    let (limit, policy): (u64, String) =
        (memory.get("maxmemory")?, memory.get("maxmemory_policy")?);
    let problem = match limit {
        0 => "has no maxmemory, so it will grow without bound".into(),
        _ if policy.starts_with("allkeys") => return None,
        _ => format!("has the maxmemory-policy {policy}, so once full it will refuse new chunks"),
    };
    let address = node.address();
    Some(format!(
        "{address} {problem}; set its maxmemory with the policy allkeys-lru, or set options.expiry"
    ))
}
