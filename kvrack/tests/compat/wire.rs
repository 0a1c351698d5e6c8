//! Messages as bytes on a socket, and a recording of them. It uses none of the server's code.

use std::{
    io::{IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde_json::Value;

/// In a recording, each message follows one of these and the digit of its connection.
pub(crate) const CLIENT: u8 = b'C';
pub(crate) const SERVER: u8 = b'S';

pub(crate) struct Message {
    pub(crate) bytes: Vec<u8>,
    pub(crate) file: Option<OwnedFd>,
}

/// Where a message's JSON ends, and where the message does.
fn ends(bytes: &[u8]) -> [usize; 2] {
    let [json, tail] = [0, 1].map(|at| u32::from_le_bytes(bytes.as_chunks().0[at]) as usize);
    [8 + json, 8 + json + tail]
}

impl Message {
    /// `None` after a hang-up.
    pub(crate) fn receive(mut stream: &UnixStream) -> Option<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), vec![0; 8]);
        let first = &mut [IoSliceMut::new(&mut bytes[..1])];
        recvmsg(stream, first, &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        stream.read_exact(&mut bytes[1..]).ok()?;
        bytes.resize(ends(&bytes)[1], 0);
        stream.read_exact(&mut bytes[8..]).ok()?;
        Some(Self { bytes, file })
    }

    /// It is lost if the peer has hung up, as a server does after a goodbye.
    pub(crate) fn send(&self, stream: &UnixStream) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let file = self.file.as_ref().map(AsFd::as_fd);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        let _ = sendmsg(stream, &[IoSlice::new(&self.bytes)], &mut control, SendFlags::NOSIGNAL);
    }

    /// Its `id`, and the name and the fields of its body.
    pub(crate) fn parts(&self) -> (u64, String, Value) {
        let json: Value = serde_json::from_slice(&self.bytes[8..ends(&self.bytes)[0]]).unwrap();
        let (name, fields) = json["body"].as_object().unwrap().iter().next().unwrap();
        (json["id"].as_u64().unwrap(), name.clone(), fields.clone())
    }
}

/// Each message of a recording, after its sender and its connection.
pub(crate) fn messages(mut recording: &[u8]) -> impl Iterator<Item = (u8, u8, Message)> {
    std::iter::from_fn(move || {
        let (&[sender, connection], rest) = recording.split_first_chunk()?;
        let (bytes, rest) = rest.split_at(ends(rest)[1]);
        recording = rest;
        Some((sender, connection, Message { bytes: bytes.into(), file: None }))
    })
}
