//! A peer that spells its messages out, so that it can send what kvrack's own never would.

use std::{
    io::{IoSlice, Read, Write},
    mem::MaybeUninit,
    os::{fd::BorrowedFd, unix::net::UnixStream},
    path::Path,
    time::Duration,
};

use kvrack::Chain;
use kvrack_manager::service::encode;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use crate::rig::{CHUNK, prompt};

pub(crate) struct Raw(pub(crate) UnixStream);

pub(crate) fn frame(id: u64, body: &Value, tail: &[u8]) -> Vec<u8> {
    let head = json!({"id": id, "body": body}).to_string();
    let lengths = [head.len(), tail.len()].map(|len| (len as u32).to_le_bytes());
    [lengths.as_flattened(), head.as_bytes(), tail].concat()
}

pub(crate) fn hello(min: u32, max: u32) -> Value {
    json!({"hello": {"min_version": min, "max_version": max}})
}

impl Raw {
    pub(crate) fn connect(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self(stream)
    }

    pub(crate) fn greet(socket: &Path, lifeline: Option<BorrowedFd<'_>>) -> Self {
        let mut raw = Self::connect(socket);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(lifeline.as_slice()));
        let hello = frame(0, &hello(1, 1), &[]);
        sendmsg(&raw.0, &[IoSlice::new(&hello)], &mut control, SendFlags::empty()).unwrap();
        assert_eq!(raw.receive().unwrap()["welcome"]["version"], 1);
        raw
    }

    pub(crate) fn send(&mut self, id: u64, body: Value, chain: Option<&Chain>) {
        self.0.write_all(&frame(id, &body, &chain.map(encode).unwrap_or_default())).unwrap();
    }

    /// The JSON of the next message, which has no bytes after that, or `None` after a hang-up.
    pub(crate) fn envelope(&mut self) -> Option<Value> {
        let mut header = [[0; 4]; 2];
        self.0.read_exact(header.as_flattened_mut()).ok()?;
        let mut head = vec![0; u32::from_le_bytes(header[0]) as usize];
        self.0.read_exact(&mut head).unwrap();
        Some(serde_json::from_slice(&head).unwrap())
    }

    /// The body of the next message that is not a segment.
    pub(crate) fn receive(&mut self) -> Option<Value> {
        let body = self.envelope()?["body"].take();
        if body["segment"].is_object() { self.receive() } else { Some(body) }
    }

    pub(crate) fn ask(&mut self, id: u64, body: Value, chain: Option<&Chain>) -> Value {
        self.send(id, body, chain);
        self.receive().unwrap()
    }

    /// Opens store 1, and gives the number of a grant to its only slot.
    pub(crate) fn take_slot(&mut self, chain: &Chain) -> Value {
        let store =
            json!({"chunks": {"start": 0, "end": 1}, "chunk_bytes": CHUNK, "wait": "never"});
        self.send(1, json!({"store": store}), Some(chain));
        self.ask(1, json!({"next": {"ahead": false}}), None)["granted"]["grants"][0]["id"].take()
    }

    /// Takes one grant and one lease.
    pub(crate) fn hold(mut self) -> Self {
        assert!(self.take_slot(&prompt("raw", 1)).is_u64());
        assert!(self.ask(2, json!({"lookup": {}}), Some(&prompt("raw", 1)))["leased"].is_object());
        self
    }
}
