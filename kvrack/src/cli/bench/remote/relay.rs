//! A TCP relay on loopback that makes a store seem further away.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{
        TcpListener, TcpSocket, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};

/// It stops when this drops.
pub(super) struct Relay {
    pub(super) address: SocketAddr,
    _accepting: JoinSet<()>,
}

impl Relay {
    /// Passes on to `target`, a host and a port, each byte `delay` after it came.
    pub(super) fn to(target: String, delay: Duration) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let (address, mut accepting) = (socket.local_addr()?, JoinSet::new());
        accepting.spawn(accept(socket.listen(1024)?, target, delay));
        Ok(Self { address, _accepting: accepting })
    }
}

async fn accept(listener: TcpListener, target: String, delay: Duration) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        connections.spawn(relay(client, target.clone(), delay));
    }
}

async fn relay(client: TcpStream, target: String, delay: Duration) -> io::Result<()> {
    let server = TcpStream::connect(target).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((requests, mut to_client), (mut replies, to_server)) =
        (client.into_split(), server.into_split());
    // The end of either way ends both.
    tokio::select! {
        ended = copy_late(requests, to_server, delay) => ended,
        ended = copy(&mut replies, &mut to_client) => ended.map(drop),
    }
}

/// Reads on while it waits, so that pipelined requests are delayed once and not one after another.
async fn copy_late(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
) -> io::Result<()> {
    let (sender, mut in_transit) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 16 << 10];
        while let len @ 1.. = from.read(&mut buffer).await? {
            let _ = sender.send((Instant::now() + delay, buffer[..len].to_vec()));
        }
        Ok(())
    };
    let write = async {
        while let Some((due, bytes)) = in_transit.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::try_join!(read, write).map(drop)
}
