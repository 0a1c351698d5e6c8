//! Replaces the manager within this process: with one of a changed config, or of the same config to
//! open the stores again after a failure.

use std::{mem, sync::Arc, time::Instant};

use kvrack_backend::{Error, Result};
use kvrack_manager::{Config, Restored, Successor, config::TierConfig};

use super::{
    host::Host,
    recorder::Recorder,
    running::{Program, Running, needs_restart, restart, retire},
};
use crate::protocol::Reloaded;

/// If it fails after it has closed the stores, the caller has to [`reopen`] them.
pub(super) async fn reload(running: &mut Running, program: &dyn Program) -> Result<Reloaded> {
    let config = program.config()?;
    check(&running.config, &config)?;
    let (old, new) = (&running.config.tiers, &config.tiers);
    let names = |of: &[TierConfig], test: &dyn Fn(&TierConfig) -> bool| {
        of.iter().filter(|tier| test(tier)).map(|tier| tier.name.clone()).collect()
    };
    let is_in =
        |tiers: &[TierConfig], tier: &TierConfig| tiers.iter().any(|it| it.name == tier.name);
    // The config's capacity also takes the place of one from a resize.
    let present = running.host.manager.status().await?.tiers;
    let is_resized = |tier: &TierConfig| {
        let capacity = present.iter().find(|it| it.name == tier.name).map(|it| it.capacity_bytes);
        tier.capacity.is_some() && capacity != Some(tier.capacity)
    };
    let changes = Reloaded {
        config: config.origin(),
        added: names(new, &|tier| !is_in(old, tier)),
        removed: names(old, &|tier| !is_in(new, tier)),
        changed: names(new, &|tier| is_in(old, tier) && (!old.contains(tier) || is_resized(tier))),
        ..Reloaded::default()
    };
    let successor = program.builder(config).successor(None)?;
    let (kept_chunks, pause_seconds) = replace(running, program, successor).await?;
    Ok(Reloaded { kept_chunks, pause_seconds, ..changes })
}

/// Opens the stores again, with the config and the keys that they had.
pub(super) async fn reopen(running: &mut Running, program: &dyn Program) -> Result<()> {
    let successor =
        program.builder(running.config.clone()).successor(Some(running.keys.clone()))?;
    replace(running, program, successor).await.map(drop)
}

/// Refuses a change to what outlives a manager.
fn check(old: &Config, new: &Config) -> Result<()> {
    let fixed = [
        ("state_dir", old.state_dir == new.state_dir),
        ("server.socket", old.server.socket == new.server.socket),
        ("server.socket_group", old.server.socket_group == new.server.socket_group),
        ("pool.hugepages", old.pool.hugepages == new.pool.hugepages),
    ];
    let of_process = [
        ("server.http", old.server.http == new.server.http),
        ("pool.preallocate", old.pool.preallocate == new.pool.preallocate),
        ("pool.numa", old.pool.numa == new.pool.numa),
    ];
    if let Some((key, _)) = fixed.iter().find(|(_, is_same)| !is_same) {
        return Err(needs_restart(new, key));
    } else if let Some((key, _)) = of_process.iter().find(|(_, is_same)| !is_same) {
        let message =
            format!("{key}: only a new process can change it; use `kvrack reload --upgrade`");
        return Err(Error::config(message).context(new.origin()));
    }
    new.server.record.as_deref().map(Recorder::open).transpose().map(drop)
}

/// Gives the number of chunks that it has kept in RAM, and the seconds for which no one was served.
async fn replace(
    running: &mut Running,
    program: &dyn Program,
    mut successor: Successor,
) -> Result<(u64, f64)> {
    let locked = program.builder(running.config.clone()).locked_folders();
    running.take_turn().await?;
    running.during(successor.open_free(&locked)).await?;
    if let Err(error) = running.close_stores().await {
        running.during(successor.abandon()).await;
        return Err(error);
    }
    let listener = running.peers_listener.clone();
    running.during(successor.open_rest(listener)).await?;

    let (config, keys) = (successor.config().clone(), successor.keys().clone());
    let (began, paused) = (Instant::now(), running.sessions.pause().await);
    let (host, restored) = match restore(running, successor, &config).await {
        Ok(new) => new,
        Err(error) => {
            running.sessions.resume(&running.host, paused);
            return Err(error);
        }
    };
    let (old, chunks) = (mem::replace(&mut running.host, host.clone()), restored.chunks);
    running.socket.http.iter().for_each(|http| http.source.started(host.clone()));
    (running.config, running.keys) = (config, keys);
    tokio::spawn(retire(old));
    running.begin(restored, paused);
    Ok((chunks, began.elapsed().as_secs_f64()))
}

async fn restore(
    running: &Running,
    mut successor: Successor,
    config: &Config,
) -> Result<(Arc<Host>, Restored)> {
    let checkpoint = match restart(&running.host.manager).and_then(|old| old.checkpoint()) {
        Ok(checkpoint) => checkpoint,
        Err(error) => {
            successor.abandon().await;
            return Err(error);
        }
    };
    let restored = successor.restore(running.host.pool.clone(), checkpoint).await?;
    match Host::new(&running.socket, restored.manager().clone(), config) {
        Ok(mut host) => {
            host.stores = running.host.stores.clone();
            Ok((host.into(), restored))
        }
        Err(error) => {
            let _ = restored.manager().close().await;
            Err(error)
        }
    }
}
