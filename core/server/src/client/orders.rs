//! Has a server reload its config, or start the process that replaces it.

use std::{path::Path, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};

use crate::protocol::{Channel, Order, Reloaded, Step};

/// Each of the server's own steps has a shorter deadline.
const PATIENCE: Duration = Duration::from_secs(3600);

/// Has the server at `socket` apply its config's file again. If that fails, its old config holds.
pub async fn reload(socket: &Path) -> Result<Reloaded> {
    match give(socket, Order::Reload {}).await? {
        Step::Reloaded(reloaded) => Ok(reloaded),
        _ => Err(Channel::out_of_turn()),
    }
}

/// Has the server at `socket` run its command again with `--take-over`, and gives the new process.
pub async fn upgrade(socket: &Path) -> Result<u32> {
    match give(socket, Order::Upgrade {}).await? {
        Step::Upgraded { pid } => Ok(pid),
        _ => Err(Channel::out_of_turn()),
    }
}

async fn give(socket: &Path, order: Order) -> Result<Step> {
    let blame = |error: Error| error.context(format_args!("the server at {}", socket.display()));
    let absent = || {
        let message = "no server is running there; start one with `kvrack serve`";
        Error::new(ErrorKind::Io, message).context(socket.display())
    };
    let mut channel = Channel::order(socket, &order).await?.ok_or_else(absent)?;
    Ok(channel.receive(PATIENCE).await.map_err(blame)?.0)
}
