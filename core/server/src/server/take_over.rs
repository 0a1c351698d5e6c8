//! Both sides of a take-over: the process that gives way, and the one that replaces it.
//!
//! One write decides which of the two is the server: that of [`Step::Serving`]. An old process that
//! gives up first shuts the socket down and then reads what is left in it, so the write either fails
//! or is seen. Until then neither touches the pool, and the new one reads no chunk.

use std::{
    fs::{self, File},
    net::TcpListener,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::MetadataExt, net},
    },
    path::Path,
    process,
    sync::Arc,
    time::{Duration, Instant},
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_manager::{Builder, Config, Successor};
use kvrack_memory::PoolOptions;
use rustix::process::geteuid;
use tokio::net::UnixListener;

use super::{
    host::Host,
    image::{self, Inherited},
    recorder::Recorder,
    running::{Program, Running, needs_restart, restart},
    session::Paused,
    sessions::Sessions,
};
use crate::{
    ClientStatus, Socket,
    http::Http,
    protocol::{Channel, Offer, Order, Step, TAKE_OVER_VERSION},
    socket::prepare,
};

/// How long each side waits for the other to open or close its tiers. Clients are served meanwhile.
const STEP_TIME: Duration = Duration::from_secs(600);
/// How long clients stay paused for a new process that hangs, and how much more for each chunk.
const PAUSE_LIMIT: Duration = Duration::from_secs(5);
const PAUSE_LIMIT_PER_CHUNK: Duration = Duration::from_micros(20);

/// The old process's side. After a success it must touch nothing any more, and has to keep `channel`
/// open until it exits. If it fails after it has closed the stores, the caller has to open them.
pub(super) async fn give_way(
    running: &mut Running,
    program: &dyn Program,
    channel: &mut Channel,
    (version, sender): (u32, &ClientStatus),
) -> Result<()> {
    let user = geteuid().as_raw();
    if sender.uid != user {
        return Err(Error::config(format!("only its own user, {user}, may take over from it")));
    } else if version != TAKE_OVER_VERSION {
        let message = format!(
            "it knows version {TAKE_OVER_VERSION} of the take-over, and not {version}; restart it"
        );
        return Err(Error::new(ErrorKind::Incompatible, message));
    }
    running.take_turn().await?;
    let offer = Offer {
        pid: process::id(),
        folders: program.builder(running.config.clone()).locked_folders(),
        state_dir: identity(&running.config.state_dir),
        socket_group: running.socket.group,
        http: running.socket.http.as_ref().map(|http| http.address),
        network: network(),
        has_huge_pages: running.host.pool.is_huge(),
    };
    let blame = |error: Error| error.context("the new process");
    channel.send(&Step::Offer(offer), []);
    running.during(channel.expect(Step::Prepared {}, STEP_TIME)).await.map_err(blame)?;
    running.close_stores().await?;
    let peers = running.peers_listener.as_deref().map(TcpListener::try_clone).transpose()?;
    channel.send(&Step::Released {}, peers.map(OwnedFd::from));
    running.during(channel.expect(Step::Opened {}, STEP_TIME)).await.map_err(blame)?;
    restart(&running.host.manager)?.check_quiet()?;

    let (began, paused) = (Instant::now(), running.sessions.pause().await);
    let outcome = match send_all(running, channel, &paused).await {
        Ok(limit) => await_commit(channel, limit).await.map_err(blame),
        Err(error) => Err(error),
    };
    match &outcome {
        Ok(()) => {
            tracing::info!(pid = sender.pid, pause = ?began.elapsed(), "another process has taken over")
        }
        Err(_) => {
            running.host.pool.thaw();
            running.sessions.resume(&running.host, paused);
        }
    }
    outcome
}

/// Gives the time that the new process may take over it.
async fn send_all(running: &Running, channel: &Channel, paused: &[Paused]) -> Result<Duration> {
    let Running { host, socket, sessions, .. } = running;
    let checkpoint = restart(&host.manager)?.checkpoint()?;
    let chunks = checkpoint.payloads.len().try_into().unwrap_or(u32::MAX);
    let mut files = image::pack(&host.pool, checkpoint, paused, sessions.accepted).await?;
    let http = socket.http.as_ref().map(|http| http.listener.as_fd());
    for file in http.into_iter().chain([sessions.listener.as_fd(), socket.lock.as_fd()]) {
        files.push(file.try_clone_to_owned()?);
    }
    channel.send(&Step::Paused {}, files);
    Ok(PAUSE_LIMIT + PAUSE_LIMIT_PER_CHUNK * chunks)
}

async fn await_commit(channel: &mut Channel, limit: Duration) -> Result<()> {
    let Err(error) = channel.expect(Step::Serving {}, limit).await else { return Ok(()) };
    channel.hang_up();
    // With the socket shut down this cannot wait, however long the deadline is.
    channel.expect(Step::Serving {}, STEP_TIME).await.map(drop).map_err(|_| error)
}

/// The new process's side. With no server at the socket it gives `None`, and has opened nothing.
pub(super) async fn take_over(builder: Builder, is_for_engine: bool) -> Result<Option<Running>> {
    let mut successor = builder.successor(None)?;
    let socket = successor.config().server.socket.clone();
    let order = Order::TakeOver { version: TAKE_OVER_VERSION };
    let Some(mut channel) = Channel::order(&socket, &order).await? else { return Ok(None) };
    let blame = |error: Error| error.context(format_args!("the server at {}", socket.display()));
    let handed = match open_tiers(&mut successor, &mut channel, &blame).await {
        Ok(handed) => handed,
        Err(error) => {
            successor.abandon().await;
            channel.fail(&error);
            return Err(error);
        }
    };
    let commit = || {
        channel.commit(&Step::Serving {}).map_err(|_| {
            blame(Error::new(ErrorKind::Io, "it has exited, or has given up waiting and goes on"))
        })
    };
    let (running, rest) =
        serve(successor, handed, is_for_engine, commit).await.inspect_err(|it| channel.fail(it))?;
    let pool = running.host.pool.clone();
    tokio::task::spawn_blocking(move || pool.warm());
    tokio::spawn(async move {
        channel.closed().await;
        drop(rest);
    });
    Ok(Some(running))
}

/// What the new process has once the old one has paused.
struct Handed {
    inherited: Inherited,
    listener: UnixListener,
    lock: File,
    /// Its own port, or else the old process's listener, if it answers HTTP at all.
    http: Option<Result<Http, TcpListener>>,
}

async fn open_tiers(
    successor: &mut Successor,
    channel: &mut Channel,
    blame: &(impl Fn(Error) -> Error + Sync),
) -> Result<Handed> {
    let config = successor.config().clone();
    let Step::Offer(offer) = channel.receive(STEP_TIME).await.map_err(blame)?.0 else {
        return Err(blame(Channel::out_of_turn()));
    };
    check(&config, &offer)?;
    tracing::info!(pid = offer.pid, "taking over from the running server");
    if let (Some(address), None) = (offer.http, config.server.http) {
        tracing::warn!("HTTP at {address} ends, since this server has no server.http or --http");
    }
    let is_same_network = offer.network == network();
    let is_bound = |wanted: &std::net::SocketAddr| {
        let is_same = |bound: std::net::SocketAddr| {
            bound.ip() == wanted.ip() && [0, bound.port()].contains(&wanted.port())
        };
        is_same_network && offer.http.is_some_and(is_same)
    };
    let own_http = match config.server.http.filter(|wanted| !is_bound(wanted)) {
        Some(address) => Some(Http::start(address).await?),
        None => None,
    };
    successor.open_free(&offer.folders).await?;
    channel.send(&Step::Prepared {}, []);
    let peers = channel.expect(Step::Released {}, STEP_TIME).await.map_err(blame)?.pop();
    successor.open_rest(peers.filter(|_| is_same_network).map(|it| Arc::new(it.into()))).await?;
    channel.send(&Step::Opened {}, []);

    let mut files = channel.expect(Step::Paused {}, STEP_TIME).await.map_err(blame)?;
    let mut last = || files.pop().ok_or_else(|| blame(Channel::out_of_turn()));
    let (lock, listener) =
        (last()?.into(), UnixListener::from_std(net::UnixListener::from(last()?))?);
    let old_http = offer.http.map(|_| last()).transpose()?.filter(|_| config.server.http.is_some());
    let http = own_http.map(Ok).or(old_http.map(|file| Err(file.into())));
    let pool = &config.pool;
    let (preallocate, hugepages, numa) = (pool.preallocate, pool.hugepages, pool.numa);
    let options = PoolOptions { preallocate, hugepages, numa, ..PoolOptions::default() };
    Ok(Handed { inherited: image::unpack(files, &options).map_err(blame)?, listener, lock, http })
}

/// Refuses a change to what the new process inherits.
fn check(config: &Config, offer: &Offer) -> Result<()> {
    let fixed = [
        ("state_dir", offer.state_dir.is_none_or(|it| Some(it) == identity(&config.state_dir))),
        ("server.socket_group", offer.socket_group == prepare(&config.server)?),
        ("pool.hugepages", config.pool.hugepages.is_none_or(|it| it == offer.has_huge_pages)),
    ];
    match fixed.iter().find(|(_, is_same)| !is_same) {
        Some((key, _)) => Err(needs_restart(config, key)),
        None => config.server.record.as_deref().map(Recorder::open).transpose().map(drop),
    }
}

/// Makes the manager, and serves if it can `commit`. It also gives what the old process has in use.
async fn serve(
    successor: Successor,
    Handed { inherited, listener, lock, http }: Handed,
    is_for_engine: bool,
    commit: impl FnOnce() -> Result<()>,
) -> Result<(Running, impl Send + 'static)> {
    let Inherited { pool, checkpoint, paused, accepted, rest } = inherited;
    let (config, keys) = (successor.config().clone(), successor.keys().clone());
    let restored = successor.restore(pool.clone(), checkpoint).await?;
    let committed = async {
        let http = match http {
            Some(Err(listener)) => Some(Http::adopt(listener).await?),
            own => own.and_then(Result::ok),
        };
        let socket = Socket::inherit(&config.server, lock, http, is_for_engine)?;
        let host = Arc::new(Host::new(&socket, restored.manager().clone(), &config)?);
        let mut running =
            Running::new(host, socket, Sessions::new(listener, accepted), config, keys);
        running.turn = Some(running.host.stores.clone().write_owned().await);
        commit().map(|()| running)
    };
    match committed.await {
        Ok(mut running) => {
            pool.thaw();
            tracing::info!(chunks = restored.chunks, clients = paused.len(), "has taken over");
            running.begin(restored, paused);
            Ok((running, rest))
        }
        Err(error) => {
            let _ = restored.manager().close().await;
            Err(error)
        }
    }
}

/// What tells a file from all others, whatever path a container has it under.
fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|found| (found.dev(), found.ino()))
}

fn network() -> Option<(u64, u64)> {
    identity(Path::new("/proc/self/ns/net"))
}
