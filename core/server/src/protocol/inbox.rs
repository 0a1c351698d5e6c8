//! Reads messages, and the descriptors that come with them.

use std::{
    collections::VecDeque,
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    ops::Range,
    os::fd::OwnedFd,
    sync::Arc,
};

use kvrack_backend::{Error, ErrorKind, Result};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::{io::Interest, net::UnixStream};

use super::{Envelope, HEADER, MAX_MESSAGE, RELEASE, oversize};

/// The buffer's size at rest. It grows with the bytes that arrive, never with what a header claims.
const BUFFER: usize = 64 << 10;
/// A peer that keeps to the protocol has at most two descriptors that are not taken yet.
const MAX_FILES: usize = 4;

pub(crate) struct Inbox {
    stream: Arc<UnixStream>,
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// `None` stands for one that this process had no free descriptor for.
    files: VecDeque<Option<OwnedFd>>,
}

pub(crate) struct Message<T> {
    pub(crate) id: u64,
    /// An error if it is well-formed, but not one that this side knows.
    pub(crate) body: Result<T>,
    /// All of it as it came, and where the bytes after its JSON start.
    frame: (Vec<u8>, usize),
}

impl<T> Message<T> {
    /// The body, the bytes that it came as, and where its tail starts in those.
    pub(crate) fn into_parts(self) -> (Result<T>, Vec<u8>, usize) {
        (self.body, self.frame.0, self.frame.1)
    }

    /// Its body as another kind of message.
    pub(crate) fn read_as<U: DeserializeOwned>(&self) -> Option<U> {
        let envelope = serde_json::from_slice::<Envelope<U>>(&self.frame.0[HEADER..self.frame.1]);
        envelope.ok().map(|envelope| envelope.body)
    }
}

impl Inbox {
    pub(super) fn new(stream: Arc<UnixStream>) -> Self {
        Self { stream, buffer: vec![0; BUFFER], unread: 0..0, files: VecDeque::new() }
    }

    /// What has arrived and has not been given out as a message.
    pub(crate) fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    /// Has a new inbox start with these bytes.
    pub(crate) fn start_with(&mut self, mut unread: Vec<u8>) {
        self.unread = 0..unread.len();
        unread.resize(unread.len().max(BUFFER), 0);
        self.buffer = unread;
    }

    /// The next message, or `None` once the peer has hung up. After an error the stream makes no
    /// more sense. Dropping the future loses nothing.
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Message<T>>> {
        loop {
            if let Some(message) = self.parse()? {
                return Ok(Some(message));
            }
            self.make_room();
            let stream = self.stream.clone();
            match stream.async_io(Interest::READABLE, || self.receive()).await {
                Ok(0) | Err(_) => return Ok(None),
                Ok(len) => self.unread.end += len,
            }
        }
    }

    /// The descriptor of the latest message, which must be of a kind that has one.
    pub(crate) fn take_file(&mut self) -> Option<OwnedFd> {
        self.files.pop_front()?
    }

    fn parse<T: DeserializeOwned>(&mut self) -> Result<Option<Message<T>>> {
        let unread = &self.buffer[self.unread.clone()];
        let Some((header, rest)) = unread.split_first_chunk::<HEADER>() else { return Ok(None) };
        let lengths = u64::from_le_bytes(*header);
        let (head, tail) = (lengths as u32 as usize, (lengths >> 32) as usize);
        if head + tail > MAX_MESSAGE {
            return Err(oversize(head + tail).context("not kvrack's protocol"));
        }
        let Some(message) = rest.get(..head + tail) else { return Ok(None) };
        let frame = (unread[..HEADER + message.len()].to_vec(), HEADER + head);
        let head = &message[..head];
        self.unread.start += HEADER + message.len();
        let (id, body) = match serde_json::from_slice::<Envelope<T>>(head) {
            Ok(Envelope { id, body }) => (id, Ok(body)),
            Err(unknown) => {
                let envelope: Envelope<IgnoredAny> =
                    serde_json::from_slice(head).map_err(|error| {
                        Error::input(brief(&error)).context("not kvrack's protocol")
                    })?;
                let why = format!("kvrack {RELEASE} knows no such message: {}", brief(&unknown));
                (envelope.id, Err(Error::new(ErrorKind::Unsupported, why)))
            }
        };
        Ok(Some(Message { id, body, frame }))
    }

    fn make_room(&mut self) {
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        if self.unread.end == self.buffer.len() {
            self.buffer.resize((2 * self.buffer.len()).min(HEADER + MAX_MESSAGE), 0);
        } else if self.unread.is_empty() && self.buffer.len() > BUFFER {
            self.buffer = vec![0; BUFFER];
        }
    }

    fn receive(&mut self) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(&mut self.buffer[self.unread.end..])];
        let received = recvmsg(&*self.stream, into, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let came = file.is_some() || received.flags.contains(ReturnFlags::CTRUNC);
        if came && self.files.len() < MAX_FILES {
            self.files.push_back(file);
        }
        Ok(received.bytes)
    }
}

/// The parser's errors quote their input, which may be as long as a message.
fn brief(error: &serde_json::Error) -> String {
    error.to_string().chars().take(120).collect()
}
