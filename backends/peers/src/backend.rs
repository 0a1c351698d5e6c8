//! The factory, and the backend's calls.
//!
//! All of its work runs on threads of its own. So however much other hosts read, they take no more
//! cores than those, and never hold up a task of the manager or of an engine.

use std::{
    io,
    net::{self, SocketAddr},
    path::Path,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use kvrack_backend::{
    Backend, Capability, Cursor, Description, Error, ErrorKind, Factory, Found, Info, Key, Listing,
    Page, Read, Record, Result, Settings, Storage, async_trait,
    peers::{Holding, Host, Mover, Peers},
};
use kvrack_lock::Mutex;
use kvrack_valkey::Commands;
use tokio::{
    net::{TcpListener, lookup_host},
    runtime::{self, Handle, Runtime},
    sync::Semaphore,
    task::spawn_blocking,
};

use crate::{
    clears,
    config::{Config, in_directory},
    directory::Directory,
    fleet::Fleet,
    local::{Local, descriptors},
    lookup,
    members::Members,
    protocol::{MAX_KEYS, Request},
    secret::FleetKey,
    server,
    session::random_nonce,
    tls::Tls,
    transfer,
};

/// The most idle connections to all members. Each can keep half a MiB of buffers.
const MAX_IDLE: usize = 512;
/// How long a close waits for a copy or a question to DNS that is under way.
const CLOSING_TIME: Duration = Duration::from_secs(2);

/// Opens NIXL's mover from the option `library`, with buffers of this many bytes. It may block.
pub type OpenMover = fn(Option<&Path>, usize) -> Result<Arc<dyn Mover>>;

/// Opens tiers of `type: peers`.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeersFactory {
    /// Without it, `mover: nixl` is refused.
    pub nixl: Option<OpenMover>,
}

#[async_trait]
impl Factory for PeersFactory {
    fn name(&self) -> &str {
        "peers"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Metrics, Capability::Headers]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        let mut description = Description::new(Storage::Shared, Config::read(settings)?.shown);
        description.is_peers = true;
        Ok(description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let config = Config::read(settings)?;
        let mut builder = runtime::Builder::new_multi_thread();
        let runtime = builder
            .worker_threads(config.threads)
            .thread_name("kvrack-peers")
            .enable_all()
            .build()?;
        let threads = Threads { handle: runtime.handle().clone(), runtime: Some(runtime).into() };
        match threads.run(start(config, self.nixl, settings.listener.clone())).await.flatten() {
            Ok((fleet, listener)) => {
                Ok(Arc::new(PeersTier { fleet, threads, listener: Some(listener).into() }))
            }
            Err(error) => threads.stop().await.and(Err(error)),
        }
    }
}

/// The `inherited` socket if it is bound to `address`, and otherwise a new one.
async fn listen(
    address: &str,
    inherited: Option<Arc<net::TcpListener>>,
) -> io::Result<Arc<net::TcpListener>> {
    let wanted: Vec<SocketAddr> = lookup_host(address).await?.collect();
    match inherited.filter(|it| it.local_addr().is_ok_and(|bound| wanted.contains(&bound))) {
        Some(listener) => Ok(listener),
        None => TcpListener::bind(&*wanted).await?.into_std().map(Arc::new),
    }
}

async fn start(
    mut config: Config,
    open_nixl: Option<OpenMover>,
    inherited: Option<Arc<net::TcpListener>>,
) -> Result<(Arc<Fleet>, Arc<net::TcpListener>)> {
    let (secret_file, nixl) = (config.secret_file.clone(), config.nixl.take());
    let read = spawn_blocking(move || {
        let lack = "options.mover: this kvrack was built without NIXL; build it with `--features nixl`, or remove the option";
        let key = FleetKey::read(&secret_file)?;
        let mover = nixl.map(|it| {
            open_nixl.ok_or_else(|| Error::config(lack))?(it.library.as_deref(), it.buffer_bytes)
        });
        Ok::<_, Error>((key, mover.transpose()?))
    });
    let (key, mover) = read.await.map_err(|_| closed())??;
    let listener = listen(&config.listen, inherited).await.map_err(|error| {
        let fix =
            "give an address of this host, with a port that no other program or kvrack listens on";
        Error::config(format!("options.listen: {}: {error}; {fix}", config.listen))
    })?;
    let (address, Config { deadlines, connections, .. }) = (listener.local_addr()?, &config);
    let directory = match &config.directory {
        Some(settings) => {
            let commands = Commands::open(settings).await.map_err(in_directory)?;
            let address = config.advertise.clone().unwrap_or_else(|| address.to_string());
            Some(Directory::new(commands, key.clone(), address, *deadlines))
        }
        None => None,
    };
    let local = Arc::new(Local {
        id: random_nonce()?,
        tls: config.tls.then(|| Tls::new(&key)).transpose()?,
        key,
        mover,
        host: OnceLock::new(),
        deadlines: *deadlines,
        connections: *connections,
        idle_connections: Semaphore::new(descriptors(MAX_IDLE)).into(),
        counters: Default::default(),
    });
    tokio::spawn(server::run(TcpListener::from_std(listener.try_clone()?)?, local.clone()));
    let fleet = Arc::new(Fleet::new(
        local.clone(),
        Members::new(local.clone(), config.members, address),
        directory,
    ));
    // An outage is no reason not to start.
    if let Err(error) = fleet.refresh_members().await
        && error.kind() == ErrorKind::Config
    {
        return Err(in_directory(error));
    }
    // The notices at start then name each member that is out of reach, or has another secret.
    if fleet.directory.is_none() {
        let (members, greeting) = (fleet.members.others(), Request::Holdings(Vec::new()));
        join_all(members.iter().map(|member| member.ask(&greeting, local.deadlines.progress)))
            .await;
    }
    fleet.check_own_address().await;
    tokio::spawn(fleet.clone().keep_up());
    Ok((fleet, listener))
}

struct Threads {
    handle: Handle,
    runtime: Mutex<Option<Runtime>>,
}

impl Threads {
    async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        self.handle.spawn(work).await.map_err(|error| match error.is_panic() {
            true => Error::new(ErrorKind::Internal, error.to_string()),
            false => closed(),
        })
    }

    /// Drops every task, and so every socket and lease.
    async fn stop(&self) -> Result<()> {
        let Some(runtime) = self.runtime.lock().take() else { return Ok(()) };
        spawn_blocking(|| runtime.shutdown_timeout(CLOSING_TIME)).await.map_err(|_| closed())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.runtime.get_mut().take().into_iter().for_each(Runtime::shutdown_background);
    }
}

struct PeersTier {
    fleet: Arc<Fleet>,
    threads: Threads,
    listener: Mutex<Option<Arc<net::TcpListener>>>,
}

impl PeersTier {
    async fn holdings(&self, keys: Vec<Key>) -> Vec<Result<Option<Holding>>> {
        let (fleet, count) = (self.fleet.clone(), keys.len());
        match self
            .threads
            .run(async move { lookup::locate(&fleet, &keys, &[]).await })
            .await
            .flatten()
        {
            Ok(holdings) => holdings.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error); count],
        }
    }

    fn fleet_and_host(&self) -> Result<(Arc<Fleet>, Arc<dyn Host>)> {
        Ok((self.fleet.clone(), self.fleet.local.host.get().ok_or_else(closed)?.clone()))
    }
}

#[async_trait]
impl Backend for PeersTier {
    fn info(&self) -> Info {
        let mut info = Info::new(Storage::Shared);
        // It stays the same when the members or the secret change, and so do this host's marks.
        info.store_id = Some("peers".into());
        info.max_batch = MAX_KEYS;
        info.gives_headers = true;
        info.notices = self.fleet.members.notices();
        if self.fleet.is_address_taken.load(Relaxed) {
            info.notices.push(
                "another host answers at this one's address; give each its own `advertise`".into(),
            );
        }
        info
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        vec![Err(takes_no_writes()); records.len()]
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let (fleet, count) = (self.fleet.clone(), reads.len());
        let results = self.threads.run(async move { transfer::get(&fleet, reads).await }).await;
        results.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        self.holdings(keys).await.into_iter().map(|it| Ok(it?.map(|it| it.len))).collect()
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        let list = |key, Holding { header, len }| Listing { key, header, len };
        let holdings = self.holdings(keys.clone()).await;
        keys.into_iter().zip(holdings).map(|(key, it)| Ok(it?.map(|it| list(key, it)))).collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        vec![Err(takes_no_writes()); keys.len()]
    }

    async fn scan(&self, _cursor: Cursor) -> Result<Page> {
        Err(Error::new(ErrorKind::Unsupported, "a peer gives its chunks only by their keys"))
    }

    async fn close(&self) -> Result<()> {
        self.listener.lock().take();
        self.threads.stop().await
    }

    fn metrics(&self) -> Vec<(String, f64)> {
        let members = self.fleet.members.others();
        let failing = members.iter().filter(|it| it.problem().is_some()).count();
        let gauges = [("members", members.len() as f64), ("unreachable_members", failing as f64)];
        let all = gauges.into_iter().chain(self.fleet.local.counters.named());
        all.map(|(name, value)| (name.into(), value)).collect()
    }

    fn peers(&self) -> Option<&dyn Peers> {
        Some(self)
    }
}

#[async_trait]
impl Peers for PeersTier {
    fn serve(&self, host: Arc<dyn Host>) {
        let _ = self.fleet.local.host.set(host);
    }

    fn listener(&self) -> Option<Arc<net::TcpListener>> {
        self.listener.lock().clone()
    }

    fn stored(&self, key: Key) {
        if self.fleet.directory.is_some() {
            self.fleet.hints.add(&key);
        }
    }

    fn report_use(&self, chain: &[Key], used: &[Key]) {
        let Ok(permit) = self.fleet.reports.clone().try_acquire_owned() else { return };
        let ([chain, used], fleet) =
            ([chain, used].map(|it| it[..it.len().min(MAX_KEYS)].to_vec()), self.fleet.clone());
        self.threads.handle.spawn(async move {
            lookup::report_use(&fleet, chain, used).await;
            drop(permit);
        });
    }

    async fn exchange_clears(&self) -> Result<()> {
        let (fleet, host) = self.fleet_and_host()?;
        self.threads.run(async move { clears::exchange(&fleet, &*host).await }).await?
    }

    async fn confirm_clears(&self) -> Result<()> {
        let (fleet, host) = self.fleet_and_host()?;
        self.threads.run(async move { clears::confirm(&fleet, &*host).await }).await?
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the backend is closed")
}

fn takes_no_writes() -> Error {
    Error::new(ErrorKind::Unsupported, "a host cannot write to its peers")
}
