//! What a client sends to a server, which must go on serving the next one.
//!
//! A line of input is a message's JSON. A chain follows it, XORed with whatever comes after a tab.
//! A line that starts with no brace is sent as it is.
#![no_main]

use std::{
    io::{IoSlice, PipeWriter, pipe},
    mem::MaybeUninit,
    os::fd::AsFd,
};

use kvrack::Namespace;
use kvrack_fuzz::{block_on, config};
use kvrack_manager::service::encode;
use kvrack_server::{Server, Socket};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::{
    io::{AsyncWriteExt, copy, sink},
    net::UnixStream,
};

fn frame(line: &[u8], chain: &[u8]) -> Vec<u8> {
    if !line.starts_with(b"{") {
        return line.to_vec();
    }
    let (json, noise) =
        line.split_at(line.iter().position(|it| *it == b'\t').unwrap_or(line.len()));
    let mut chain = chain.to_vec();
    chain.iter_mut().zip(noise.iter().skip(1)).for_each(|(byte, noise)| *byte ^= noise);
    let lengths = [json.len(), chain.len()].map(|len| (len as u32).to_le_bytes());
    [lengths.as_flattened(), json, &chain].concat()
}

/// Sends `start` with a lifeline, which is cut when the result drops. Without one the server would
/// watch this process, and keep the memory of each input's open grants for ever.
fn send_with_lifeline(stream: &UnixStream, start: &[u8]) -> PipeWriter {
    let (theirs, ours) = pipe().unwrap();
    let (files, mut space) = ([theirs.as_fd()], [MaybeUninit::uninit(); 64]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    sendmsg(stream, &[IoSlice::new(start)], &mut control, SendFlags::empty()).unwrap();
    ours
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let namespace = Namespace::builder("model").chunk_tokens(1).build().unwrap();
    let chain = encode(&namespace.chain(&[1, 2, 3]).unwrap());
    let lines = input.split(|byte| *byte == b'\n');
    let sent: Vec<_> = lines.flat_map(|line| frame(line, &chain)).collect();
    let folder = tempfile::tempdir().unwrap();
    let config = config(folder.path());
    block_on(async {
        let socket = Socket::claim(&config.server).await.unwrap();
        let manager = kvrack::builder(config.clone()).open().await.unwrap();
        let clients = async {
            let stream = UnixStream::connect(&config.server.socket).await.unwrap();
            let (start, rest) = sent.split_at(sent.len().min(1));
            let lifeline = send_with_lifeline(&stream, start);
            let ((mut replies, mut requests), mut unread) = (stream.into_split(), sink());
            // The server may hang up at any point.
            let send = async { requests.write_all(rest).await.and(requests.shutdown().await) };
            let _ = tokio::join!(send, copy(&mut replies, &mut unread));
            drop(lifeline);
            let next = kvrack::connect(&config.server.socket).await.unwrap();
            next.status().await.unwrap();
        };
        Server::new(socket, manager, &config).unwrap().run(clients).await.unwrap();
    });
});
