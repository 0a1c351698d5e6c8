//! The process at the other end of a connection: who it is, and when it has exited.
#![allow(unsafe_code)]

use std::{os::fd::OwnedFd, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use nix::unistd::User;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixStream,
};

use crate::ClientStatus;

/// What the kernel says of the peer. A process in another container may have no pid here.
pub(super) async fn identify(stream: &UnixStream) -> Result<ClientStatus> {
    let peer = stream.peer_cred()?;
    let (pid, uid) = (peer.pid().map(i32::cast_unsigned).filter(|pid| *pid > 0), peer.uid());
    // A name can take a directory service's time.
    let name = tokio::task::spawn_blocking(move || User::from_uid(uid.into()));
    let name = tokio::time::timeout(Duration::from_millis(100), name).await;
    let user = if let Ok(Ok(Ok(Some(user)))) = name { user.name } else { uid.to_string() };
    Ok(ClientStatus { pid, uid, user, connected: true, ..ClientStatus::default() })
}

/// A descriptor that turns readable when the peer can no longer touch the pool.
pub(super) struct Lifeline(AsyncFd<OwnedFd>);

impl Lifeline {
    /// The one that the peer has sent works across PID namespaces, so it comes first.
    /// A peer that cannot be watched is refused, since its grants could never be reclaimed.
    pub(super) fn new(sent: Option<OwnedFd>, pid: Option<u32>) -> Result<Self> {
        // SAFETY: an `OwnedFd` keeps its descriptor open and unchanged until it drops.
        let watch =
            |file| unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }.ok();
        let open = || pidfd_open(Pid::from_raw(pid?.cast_signed())?, PidfdFlags::empty()).ok();
        sent.and_then(watch).or_else(|| watch(open()?)).map(Self).ok_or_else(|| {
            let message = "the server has no descriptor by which to see this client exit; \
                           raise the server's ulimit -n";
            Error::new(ErrorKind::Full, message)
        })
    }

    pub(super) fn into_file(self) -> OwnedFd {
        self.0.into_inner()
    }

    pub(super) async fn cut(&self) {
        if self.0.readable().await.is_err() {
            std::future::pending().await
        }
    }
}
