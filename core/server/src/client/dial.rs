//! Connects and greets.

use std::{io, os::fd::OwnedFd, path::Path, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use rustix::process::{PidfdFlags, geteuid, getpid, pidfd_open};
use tokio::{net::UnixStream, time::timeout};

use super::connection::{Connection, silent, unexpected};
use crate::{
    protocol::{Inbox, NO_EXCHANGE, Outbox, Reply, Request, VERSIONS, Welcome, mismatch},
    socket_path::{check_path, is_absent},
};

const GREETING_TIME: Duration = Duration::from_secs(3);

/// A socket on which a server has welcomed this process.
pub(crate) struct Greeted {
    pub(super) outbox: Arc<Outbox>,
    pub(super) inbox: Inbox,
    pub(crate) welcome: Welcome,
    lifeline: Option<OwnedFd>,
}

pub(super) async fn dial(socket: &Path) -> Result<Arc<Connection>> {
    let Greeted { outbox, inbox, welcome, lifeline } = reach(socket).await?;
    Ok(Connection::start(outbox, inbox, welcome, lifeline))
}

/// The error's kind is [`ErrorKind::Io`] if there is no server, so that starting one may help.
pub(crate) async fn reach(socket: &Path) -> Result<Greeted> {
    check_path(socket)?;
    let greeted = timeout(GREETING_TIME, greet(socket)).await;
    greeted.unwrap_or_else(|_| Err(silent())).map_err(|error| error.context(socket.display()))
}

async fn greet(socket: &Path) -> Result<Greeted> {
    let (outbox, mut inbox) = Outbox::open(UnixStream::connect(socket).await.map_err(explain)?);
    let (lifeline, kept) = lifeline()?;
    let hello = Request::Hello { min_version: *VERSIONS.start(), max_version: *VERSIONS.end() };
    outbox.send_with(NO_EXCHANGE, &hello, &[], Some(lifeline))?;
    let hung_up = || Error::new(ErrorKind::Io, "the server hung up; it may be closing");
    match inbox.next().await?.ok_or_else(hung_up)?.body? {
        Reply::Welcome(welcome) if VERSIONS.contains(&welcome.version) => {
            Ok(Greeted { outbox, inbox, welcome, lifeline: kept })
        }
        Reply::Welcome(welcome) => Err(mismatch(&VERSIONS, &(welcome.version..=welcome.version))),
        Reply::Error(failure) => Err(failure.into()),
        _ => Err(unexpected()),
    }
}

/// A descriptor by which the server sees this process exit, and one that has to stay open here.
///
/// Where there is no pidfd, a pipe does. A forked child then puts the end off until its own.
fn lifeline() -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    match pidfd_open(getpid(), PidfdFlags::empty()) {
        Ok(pidfd) => Ok((pidfd, None)),
        Err(_) => io::pipe().map(|(reader, writer)| (reader.into(), Some(writer.into()))),
    }
}

fn explain(error: io::Error) -> Error {
    match error.kind() {
        _ if is_absent(&error) => Error::new(
            ErrorKind::Io,
            format!("no server is running there: {error}; start one with `kvrack serve`"),
        ),
        io::ErrorKind::PermissionDenied => Error::config(format!(
            "permission denied to user {}; run as the server's user, or in the group that its \
             server.socket_group names",
            geteuid().as_raw()
        )),
        io::ErrorKind::WouldBlock => silent(),
        _ => Error::config(format!("cannot connect: {error}")),
    }
}
