//! One client, from its greeting to the end of its last grant.
//!
//! Leases end with the connection. Grants do not: a process that has lost its socket may be in the
//! middle of a copy, so they end only when it says goodbye or has exited.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::{
    net::UnixStream,
    time::{interval, timeout},
};

use super::{
    Host,
    account::Account,
    budget::Budget,
    exchanges::{Client, Exchanges},
    peer::{Lifeline, identify},
};
use crate::{
    ClientStatus,
    protocol::{Inbox, NO_EXCHANGE, Outbox, Reply, Request, VERSIONS, Welcome, mismatch},
};

const GREETING_TIME: Duration = Duration::from_secs(10);
/// How often loads are checked for having stalled.
const TICK: Duration = Duration::from_millis(500);

pub(super) async fn run(host: Arc<Host>, number: u64, stream: UnixStream) {
    let presence = Presence::new(&host);
    let Some((client, inbox, lifeline)) = admit(&host, number, stream).await else { return };
    let account = client.account.clone();
    host.accounts.lock().insert(number, account.clone());
    let ClientStatus { pid, uid, .. } = account.status();
    tracing::info!(client = number, pid, uid, "a client has connected");
    let said_goodbye = attend(client, inbox, &lifeline).await;
    tracing::info!(client = number, pid, uid, "a client has left");
    account.update(|status| (status.connected, status.leases) = (false, 0));
    drop(presence);
    if !said_goodbye && account.status().grants > 0 {
        lifeline.cut().await;
    }
    account.settle();
    host.accounts.lock().remove(&number);
}

/// Keeps the server from counting as idle.
struct Presence<'a>(&'a Host);

impl<'a> Presence<'a> {
    fn new(host: &'a Host) -> Self {
        host.connected.send_modify(|clients| *clients += 1);
        Self(host)
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.0.connected.send_modify(|clients| *clients -= 1);
    }
}

async fn admit(
    host: &Arc<Host>,
    number: u64,
    stream: UnixStream,
) -> Option<(Arc<Client>, Inbox, Lifeline)> {
    let status = identify(&stream).await.ok()?;
    let (outbox, mut inbox) = Outbox::open(stream);
    let late = || Error::new(ErrorKind::Timeout, "the client sent no hello");
    let greeting = timeout(GREETING_TIME, greet(host, &mut inbox)).await;
    let (id, welcome) = greeting.unwrap_or_else(|_| Some((NO_EXCHANGE, Err(late()))))?;
    let admitted = welcome.and_then(|it| Ok((it, Lifeline::new(inbox.take_file(), status.pid)?)));
    let (welcome, lifeline) = admitted.map_err(|error| dismiss(&outbox, id, error)).ok()?;
    let account = Account::new(status, Budget::new(host.limits.clone()), welcome.pool_bytes).into();
    outbox.send(id, &Reply::Welcome(welcome));
    Some((Arc::new(Client { host: host.clone(), number, account, outbox }), inbox, lifeline))
}

/// The answer to the first message, if one comes.
async fn greet(host: &Host, inbox: &mut Inbox) -> Option<(u64, Result<Welcome>)> {
    let message = match inbox.next().await.transpose()? {
        Ok(message) => message,
        Err(garbage) => return Some((NO_EXCHANGE, Err(garbage))),
    };
    let Ok(Request::Hello { min_version, max_version }) = message.body else {
        return Some((message.id, Err(Error::input("the first message must be a hello"))));
    };
    let (theirs, version) = (min_version..=max_version, max_version.min(*VERSIONS.end()));
    if !theirs.contains(&version) || !VERSIONS.contains(&version) {
        return Some((message.id, Err(mismatch(&theirs, &VERSIONS))));
    }
    Some((message.id, Ok(host.welcome(version))))
}

/// Serves until the connection ends, and says whether the client said goodbye.
async fn attend(client: Arc<Client>, inbox: Inbox, lifeline: &Lifeline) -> bool {
    let outbox = client.outbox.clone();
    // A forked child may hold the socket open. What the process sent before its end still counts.
    let watch = async {
        lifeline.cut().await;
        outbox.hang_up();
        std::future::pending().await
    };
    let said_goodbye = tokio::select! {
        served = serve(client, inbox) => served.unwrap_or_else(|error| {
            dismiss(&outbox, NO_EXCHANGE, error);
            false
        }),
        () = outbox.write_behind() => false,
        () = watch => false,
    };
    outbox.hang_up();
    said_goodbye
}

async fn serve(client: Arc<Client>, mut inbox: Inbox) -> Result<bool> {
    let Client { host, account, outbox, .. } = &*client;
    let mut exchanges = Exchanges::new(client.clone());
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
                Some(message) => match message.body {
                    Ok(Request::Goodbye {}) => return Ok(true),
                    Ok(request) => exchanges.handle(message.id, request, &message.tail),
                    Err(unknown) => outbox.send(message.id, &Reply::from(unknown)),
                },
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
