//! Tells a `Type=notify` unit that clients can connect, and which process serves them.

use std::{
    env,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
};

/// Lets engines be ordered after the server.
pub(super) fn notify_ready() {
    notify("READY=1", "that the server is ready");
}

/// Keeps the unit running when this process exits.
pub(super) fn notify_successor(pid: u32) {
    notify(&format!("MAINPID={pid}"), "which process has taken over");
}

/// Does nothing outside such a unit.
fn notify(message: &str, meaning: &str) {
    let Some(socket) = env::var_os("NOTIFY_SOCKET").filter(|it| !it.is_empty()) else { return };
    let send = || {
        let address = match socket.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&socket)?,
        };
        UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)
    };
    if let Err(error) = send() {
        tracing::warn!("cannot tell NOTIFY_SOCKET {socket:?} {meaning}: {error}");
    }
}
