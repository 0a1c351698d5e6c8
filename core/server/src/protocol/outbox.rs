//! Sends messages in order, from any thread, and never makes the sender wait.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    process,
    sync::Arc,
    time::Duration,
};

use kvrack_backend::{Error, Result};
use kvrack_lock::Mutex;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown};
use serde::Serialize;
use tokio::{io::Interest, net::UnixStream, sync::Notify};

use super::{Envelope, HEADER, Inbox, MAX_MESSAGE, oversize};

/// How long a message that is in no hurry waits for others to share a system call with.
const LINGER: Duration = Duration::from_millis(1);
/// Messages are joined up to this length.
const PACKET: usize = 32 << 10;
/// The packets that may wait for a peer before it counts as not reading.
const BACKLOG: usize = 256;

pub(crate) struct Outbox {
    stream: Arc<UnixStream>,
    process: u32,
    queue: Mutex<VecDeque<Packet>>,
    filled: Notify,
    drained: Notify,
}

/// Messages, of which the first may have a descriptor.
struct Packet {
    bytes: Vec<u8>,
    sent: usize,
    file: Option<OwnedFd>,
}

impl Outbox {
    pub(crate) fn open(stream: UnixStream) -> (Arc<Self>, Inbox) {
        let (stream, process) = (Arc::new(stream), process::id());
        let inbox = Inbox::new(stream.clone());
        let (queue, filled, drained) = Default::default();
        (Arc::new(Self { stream, process, queue, filled, drained }), inbox)
    }

    /// Whether this is a forked child, which must not speak for its parent.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    /// Sends a message that is short by its nature.
    pub(crate) fn send(&self, id: u64, body: &impl Serialize) {
        if let Err(error) = self.send_with(id, body, &[], None) {
            tracing::warn!("a message was not sent: {error}");
        }
    }

    /// Fails only for the message's own sake. A broken connection shows in the inbox.
    pub(crate) fn send_with(
        &self,
        id: u64,
        body: &impl Serialize,
        tail: &[u8],
        file: Option<OwnedFd>,
    ) -> Result<()> {
        let bytes = encode(id, body, tail)?;
        if !self.is_inherited() {
            self.push(bytes, file);
            if self.flush().is_err() {
                self.filled.notify_one();
            }
        }
        Ok(())
    }

    /// Sends a short message now or never, and says which. Nothing else may be waiting.
    pub(crate) fn send_now(&self, id: u64, body: &impl Serialize) -> Result<()> {
        let mut packet = Packet { bytes: encode(id, body, &[])?, sent: 0, file: None };
        Ok(packet.write(&self.stream)?)
    }

    /// The socket, for another outbox to go on with.
    pub(crate) fn socket(&self) -> io::Result<OwnedFd> {
        self.stream.as_fd().try_clone_to_owned()
    }

    /// Takes out what has not been written, with the descriptor that goes with each part.
    pub(crate) fn take_unsent(&self) -> Vec<(Vec<u8>, Option<OwnedFd>)> {
        let rest = |mut packet: Packet| (packet.bytes.split_off(packet.sent), packet.file);
        self.queue.lock().drain(..).map(rest).collect()
    }

    /// Queues a part that another outbox has left [unsent](Self::take_unsent).
    pub(crate) fn resend(&self, bytes: Vec<u8>, file: Option<OwnedFd>) {
        self.push(bytes, file);
        self.filled.notify_one();
    }

    /// Sends a short message along with the next one, or in a moment.
    pub(crate) fn send_soon(&self, id: u64, body: &impl Serialize) {
        if let (false, Ok(bytes)) = (self.is_inherited(), encode(id, body, &[])) {
            self.push(bytes, None);
            self.filled.notify_one();
        }
    }

    /// Writes what senders have left behind, for as long as it is polled.
    pub(crate) async fn write_behind(&self) {
        loop {
            self.filled.notified().await;
            tokio::time::sleep(LINGER).await;
            if self.stream.async_io(Interest::WRITABLE, || self.flush()).await.is_err() {
                return;
            }
        }
    }

    /// Waits while the peer is far behind with its reading.
    pub(crate) async fn room(&self) {
        loop {
            let drained = self.drained.notified();
            if self.queue.lock().len() < BACKLOG {
                return;
            }
            drained.await;
        }
    }

    /// Ends the stream for both sides, whoever else has inherited it. What has arrived can still
    /// be read.
    pub(crate) fn hang_up(&self) {
        let _ = net::shutdown(&*self.stream, Shutdown::Both);
    }

    fn push(&self, bytes: Vec<u8>, file: Option<OwnedFd>) {
        let mut queue = self.queue.lock();
        match queue.back_mut() {
            Some(last) if file.is_none() && last.bytes.len() < PACKET => last.bytes.extend(bytes),
            _ => queue.push_back(Packet { bytes, sent: 0, file }),
        }
    }

    /// Fails only if the socket is full.
    fn flush(&self) -> io::Result<()> {
        let mut queue = self.queue.lock();
        let was_behind = queue.len() >= BACKLOG;
        let mut outcome = Ok(());
        while let Some(packet) = queue.front_mut().filter(|_| outcome.is_ok()) {
            match packet.write(&self.stream) {
                Ok(()) => drop(queue.pop_front()),
                Err(full) if full.kind() == io::ErrorKind::WouldBlock => outcome = Err(full),
                Err(_) => {
                    self.hang_up();
                    queue.clear();
                }
            }
        }
        if was_behind {
            self.drained.notify_waiters();
        }
        outcome
    }
}

impl Packet {
    fn write(&mut self, stream: &UnixStream) -> io::Result<()> {
        while self.sent < self.bytes.len() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let file = self.file.as_ref().map(AsFd::as_fd);
            let mut control = SendAncillaryBuffer::new(&mut space);
            if file.is_some() {
                control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
            }
            let rest = [IoSlice::new(&self.bytes[self.sent..])];
            self.sent += net::sendmsg(stream, &rest, &mut control, SendFlags::NOSIGNAL)?;
            self.file = None;
        }
        Ok(())
    }
}

fn encode(id: u64, body: &impl Serialize, tail: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(128 + tail.len());
    bytes.extend([0; HEADER]);
    serde_json::to_writer(&mut bytes, &Envelope { id, body })
        .map_err(|error| Error::input(error.to_string()))?;
    let head = bytes.len() - HEADER;
    if head + tail.len() > MAX_MESSAGE {
        return Err(oversize(head + tail.len()));
    }
    bytes[..HEADER].copy_from_slice(&(head as u64 | (tail.len() as u64) << 32).to_le_bytes());
    bytes.extend(tail);
    Ok(bytes)
}
