//! One client, from its greeting to the end of its last grant.
//!
//! Leases end with the connection. Grants do not: a process that has lost its socket may be in the
//! middle of a copy, so they end only when it says goodbye or has exited.
//!
//! A session can be paused between two messages, and resumed on another manager or in another
//! process. The client is not told: it keeps its socket, its mappings and all its numbers.

use std::{
    io,
    os::{fd::OwnedFd, unix::net},
    sync::Arc,
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::{
    net::UnixStream,
    sync::watch,
    time::{interval, timeout},
};

use super::{
    account::{Account, Granted},
    budget::Budget,
    exchanges::{Client, Exchanges},
    host::Host,
    peer::{Lifeline, identify},
    saved::{SavedConnection, SavedSession},
};
use crate::{
    ClientStatus,
    protocol::{Channel, Inbox, NO_EXCHANGE, Order, Outbox, Reply, Request, VERSIONS, mismatch},
};

const GREETING_TIME: Duration = Duration::from_secs(10);
/// How often loads are checked for having stalled.
const TICK: Duration = Duration::from_millis(500);

/// Turns true when every session is to pause.
pub(super) type Pausing = watch::Receiver<bool>;

/// How a session's task ends, unless its client has left.
pub(super) enum Outcome {
    Paused(Paused),
    Ordered(Ordered),
}

/// A session that nothing serves.
pub(super) struct Paused {
    pub(super) saved: SavedSession,
    /// The lifeline, the socket and the files of what is unsent, as far as it has those.
    pub(super) files: Vec<OwnedFd>,
    pub(super) memory: Granted,
}

/// A connection that has begun with an order.
pub(super) struct Ordered {
    pub(super) order: Order,
    pub(super) channel: Channel,
    pub(super) sender: ClientStatus,
}

pub(super) enum Session {
    New { host: Arc<Host>, number: u64, stream: UnixStream, unread: Vec<u8> },
    Admitted(Box<Admitted>),
}

pub(super) struct Admitted {
    host: Arc<Host>,
    number: u64,
    account: Arc<Account>,
    lifeline: Lifeline,
    connection: Option<Connection>,
}

struct Connection {
    exchanges: Exchanges,
    outbox: Arc<Outbox>,
    inbox: Inbox,
}

enum Greeting {
    Hello(u64, Result<u32>),
    Order(Order),
}

impl Session {
    /// Gives the client its grants and leases back at once. Nothing is served before it runs.
    pub(super) fn resume(host: Arc<Host>, Paused { saved, files, memory }: Paused) -> Result<Self> {
        let (SavedSession { number, account, connection }, mut files) = (saved, files.into_iter());
        let Some(account) = account else {
            let (stream, unread) =
                (stream_of(files.next())?, connection.unwrap_or_default().unread);
            return Ok(Self::New { host, number, stream, unread });
        };
        let (account, retired) =
            Account::resume(account, memory, Budget::new(host.limits.clone()), &host.pool);
        let (account, lifeline) = (Arc::new(account), Lifeline::new(files.next(), None)?);
        let resume = |mut saved: SavedConnection| {
            let (outbox, mut inbox) = Outbox::open(stream_of(files.next()).ok()?);
            let client = Client {
                host: host.clone(),
                number,
                account: account.clone(),
                outbox: outbox.clone(),
            };
            for (bytes, has_file) in std::mem::take(&mut saved.unsent) {
                outbox.resend(bytes, has_file.then(|| files.next()).flatten());
            }
            retired
                .into_iter()
                .for_each(|segment| outbox.send(NO_EXCHANGE, &Reply::Retired { segment }));
            let exchanges = Exchanges::resume(client.into(), &mut saved);
            inbox.start_with(saved.unread);
            Some(Connection { exchanges, outbox, inbox })
        };
        let connection = connection.and_then(resume);
        host.accounts.lock().insert(number, account.clone());
        Ok(Self::Admitted(Admitted { host, number, account, lifeline, connection }.into()))
    }

    pub(super) async fn run(self, mut pausing: Pausing) -> Option<Outcome> {
        let (presence, admitted) = match self {
            Self::Admitted(admitted) => (Presence::new(&admitted.host), *admitted),
            Self::New { host, number, stream, unread } => {
                let presence = Presence::new(&host);
                match admit(host, number, stream, unread, &mut pausing).await? {
                    Ok(admitted) => (presence, admitted),
                    Err(outcome) => return Some(outcome),
                }
            }
        };
        admitted.run(presence, pausing).await.map(Outcome::Paused)
    }
}

impl Admitted {
    async fn run(mut self, presence: Presence, mut pausing: Pausing) -> Option<Paused> {
        let mut said_goodbye = false;
        if let Some(connection) = &mut self.connection {
            tokio::select! {
                said = attend(&self.host, &self.account, connection, &self.lifeline) => said_goodbye = said,
                () = paused(&mut pausing) => return Some(self.pause().await),
            }
            let ClientStatus { pid, uid, .. } = self.account.status();
            tracing::info!(client = self.number, pid, uid, "a client has left");
        }
        self.connection = None;
        self.account.update(|status| (status.connected, status.leases) = (false, 0));
        drop(presence);
        if !said_goodbye && self.account.status().grants > 0 {
            tokio::select! {
                () = self.lifeline.cut() => {}
                () = paused(&mut pausing) => return Some(self.pause().await),
            }
        }
        self.account.settle();
        self.host.accounts.lock().remove(&self.number);
        None
    }

    async fn pause(self) -> Paused {
        let Self { host, number, account, lifeline, connection } = self;
        let (mut files, mut saved_connection) = (vec![lifeline.into_file()], None);
        if let Some(Connection { exchanges, outbox, inbox }) = connection {
            saved_connection = save_connection(exchanges.save().await, &outbox, &inbox, &mut files);
        }
        host.accounts.lock().remove(&number);
        let (account, memory) = account.save();
        let saved = SavedSession { number, account: Some(account), connection: saved_connection };
        Paused { saved, files, memory }
    }
}

/// With no descriptor to spare, the client loses its connection, and makes a new one.
fn save_connection(
    mut saved: SavedConnection,
    outbox: &Outbox,
    inbox: &Inbox,
    files: &mut Vec<OwnedFd>,
) -> Option<SavedConnection> {
    files.push(outbox.socket().inspect_err(|_| outbox.hang_up()).ok()?);
    saved.unread.extend(inbox.unread());
    for (bytes, file) in outbox.take_unsent() {
        saved.unsent.push((bytes, file.is_some()));
        files.extend(file);
    }
    Some(saved)
}

fn stream_of(file: Option<OwnedFd>) -> io::Result<UnixStream> {
    UnixStream::from_std(net::UnixStream::from(file.ok_or(io::ErrorKind::NotFound)?))
}

async fn paused(pausing: &mut Pausing) {
    if pausing.wait_for(|is_pausing| *is_pausing).await.is_err() {
        std::future::pending().await
    }
}

/// Keeps the server from counting as idle.
struct Presence(Arc<Host>);

impl Presence {
    fn new(host: &Arc<Host>) -> Self {
        host.connected.send_modify(|clients| *clients += 1);
        Self(host.clone())
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.connected.send_modify(|clients| *clients -= 1);
    }
}

async fn admit(
    host: Arc<Host>,
    number: u64,
    stream: UnixStream,
    unread: Vec<u8>,
    pausing: &mut Pausing,
) -> Option<Result<Admitted, Outcome>> {
    let status = identify(&stream).await.ok()?;
    let (outbox, mut inbox) = Outbox::open(stream);
    inbox.start_with(unread);
    let late = || Error::new(ErrorKind::Timeout, "the client sent no hello");
    let greeting = tokio::select! {
        greeting = timeout(GREETING_TIME, greet(&mut inbox)) => greeting,
        () = paused(pausing) => {
            let mut files = Vec::new();
            let connection = Some(save_connection(Default::default(), &outbox, &inbox, &mut files)?);
            let saved = SavedSession { number, account: None, connection };
            return Some(Err(Outcome::Paused(Paused { saved, files, memory: Granted::default() })));
        }
    };
    let (id, version) =
        match greeting.unwrap_or_else(|_| Some(Greeting::Hello(NO_EXCHANGE, Err(late()))))? {
            Greeting::Hello(id, version) => (id, version),
            Greeting::Order(order) => {
                let channel = Channel::new(outbox, inbox);
                return Some(Err(Outcome::Ordered(Ordered { order, channel, sender: status })));
            }
        };
    let admitted = version.and_then(|it| Ok((it, Lifeline::new(inbox.take_file(), status.pid)?)));
    let (version, lifeline) = admitted.map_err(|error| dismiss(&outbox, id, error)).ok()?;
    let (welcome, ClientStatus { pid, uid, .. }) = (host.welcome(version), &status);
    tracing::info!(client = number, pid, uid, "a client has connected");
    let account =
        Arc::new(Account::new(status, Budget::new(host.limits.clone()), welcome.pool_bytes));
    outbox.send(id, &Reply::Welcome(welcome));
    host.accounts.lock().insert(number, account.clone());
    let client =
        Client { host: host.clone(), number, account: account.clone(), outbox: outbox.clone() };
    let connection = Some(Connection { exchanges: Exchanges::new(client.into()), outbox, inbox });
    Some(Ok(Admitted { host, number, account, lifeline, connection }))
}

/// What the first message asks for, if one comes. A hello gets a version of the protocol.
async fn greet(inbox: &mut Inbox) -> Option<Greeting> {
    let message = match inbox.next().await.transpose()? {
        Ok(message) => message,
        Err(garbage) => return Some(Greeting::Hello(NO_EXCHANGE, Err(garbage))),
    };
    let Ok(Request::Hello { min_version, max_version }) = message.body else {
        let refusal = Err(Error::input("the first message must be a hello"));
        return Some(
            message.read_as().map_or(Greeting::Hello(message.id, refusal), Greeting::Order),
        );
    };
    let (theirs, version) = (min_version..=max_version, max_version.min(*VERSIONS.end()));
    let is_agreed = theirs.contains(&version) && VERSIONS.contains(&version);
    let version = is_agreed.then_some(version).ok_or_else(|| mismatch(&theirs, &VERSIONS));
    Some(Greeting::Hello(message.id, version))
}

/// Serves until the connection ends, and says whether the client said goodbye. Dropping the future
/// loses no message.
async fn attend(
    host: &Host,
    account: &Account,
    connection: &mut Connection,
    lifeline: &Lifeline,
) -> bool {
    let outbox = connection.outbox.clone();
    // A forked child may hold the socket open. What the process sent before its end still counts.
    let watch = async {
        lifeline.cut().await;
        outbox.hang_up();
        std::future::pending().await
    };
    let said_goodbye = tokio::select! {
        served = serve(host, account, connection) => served.unwrap_or_else(|error| {
            dismiss(&outbox, NO_EXCHANGE, error);
            false
        }),
        () = outbox.write_behind() => false,
        () = watch => false,
    };
    outbox.hang_up();
    said_goodbye
}

async fn serve(host: &Host, account: &Account, connection: &mut Connection) -> Result<bool> {
    let Connection { exchanges, outbox, inbox } = connection;
    let (mut retirements, mut ticks) = (host.pool.retirements(), interval(TICK));
    // The pool may have been resized since the welcome.
    retirements.mark_changed();
    loop {
        let next = async {
            outbox.room().await;
            inbox.next().await
        };
        tokio::select! {
            message = next => match message? {
                None => return Ok(false),
                Some(message) if matches!(message.body, Ok(Request::Goodbye {})) => return Ok(true),
                Some(message) => exchanges.handle(message),
            },
            Ok(()) = retirements.changed() => account.follow_pool(&host.pool, outbox),
            _ = ticks.tick() => exchanges.pause_idle_loads(),
        }
    }
}

fn dismiss(outbox: &Outbox, id: u64, error: Error) {
    tracing::warn!("a client was turned away: {error}");
    outbox.send(id, &Reply::from(error));
}
