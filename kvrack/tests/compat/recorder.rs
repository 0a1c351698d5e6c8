//! Records what this build's client and server say to each other.

use std::{
    fs,
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::Mutex,
    thread,
    time::Duration,
};

use kvrack::Wait;
use kvrack_manager::service;
use kvrack_server::Follower;
use serde_json::Value;

use crate::{
    prompt::{chain, payload, scope},
    release::{Release, list},
    rig::Rig,
    wire::{CLIENT, Message, SERVER},
};

pub(crate) fn write(release: &Release) {
    let (folder, contents) = (release.create("socket"), release.contents("socket"));
    let rig = Rig::with(contents["config"].clone());
    let (server, socket) = (rig.serve(), rig.socket());
    let listener = UnixListener::bind(rig.path("relay.sock")).unwrap();
    let recording = thread::spawn(move || relay(&listener, &socket));
    converse(&rig.path("relay.sock"), &contents);
    fs::write(folder.join("exchange.bin"), recording.join().unwrap()).unwrap();
    assert!(server.terminate().success());
    fs::write(folder.join("trace.jsonl"), fs::read(rig.path("trace.jsonl")).unwrap()).unwrap();
}

/// Stands between two clients and the server, and gives all that passed once they have left.
fn relay(listener: &UnixListener, socket: &Path) -> Vec<u8> {
    let recording = Mutex::new(Vec::new());
    thread::scope(|threads| {
        for connection in [b'0', b'1'] {
            let (client, server) = (listener.accept().unwrap().0, UnixStream::connect(socket));
            let (server, recording) = (server.unwrap(), &recording);
            for (sender, from, to) in [(CLIENT, &client, &server), (SERVER, &server, &client)] {
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                threads.spawn(move || pass_on([sender, connection], &from, &to, recording));
            }
        }
    });
    recording.into_inner().unwrap()
}

/// A message is noted before it is passed on, so none stands before its cause.
fn pass_on(tag: [u8; 2], from: &UnixStream, to: &UnixStream, recording: &Mutex<Vec<u8>>) {
    while let Some(message) = Message::receive(from) {
        recording.lock().unwrap().extend([&tag[..], &message.bytes].concat());
        message.send(to);
    }
    let _ = to.shutdown(Shutdown::Write);
}

/// Transfers have one chunk each, so that a server's choice of batches does not show.
#[tokio::main(flavor = "current_thread")]
async fn converse(socket: &Path, contents: &Value) {
    let client = kvrack::connect(socket).await.unwrap();
    let mut follower = Follower::connect(socket, true).await.unwrap();
    let (prompt, chain) = (&contents["prompt"], chain(&contents["prompt"]));
    let store = async |index: usize, wait| {
        let bytes = payload(prompt, index);
        let mut store = client.store(&chain, index..index + 1, bytes.len(), wait).unwrap();
        let mut slot = store.next().await.unwrap();
        slot.buffer.bytes_mut().unwrap().copy_from_slice(&bytes);
        store.commit(slot);
        assert_eq!(store.finish().await, Ok(1));
    };

    store(0, Wait::Never).await;
    for _snapshot_and_its_chunk in 0..2 {
        follower.next().await.unwrap();
    }
    for target in list(&contents["clears"]) {
        client.clear(scope(target)).await.unwrap();
        follower.next().await.unwrap();
        assert_eq!(client.lookup(&chain).await.chunks(), 0);
        store(0, Wait::Never).await;
        follower.next().await.unwrap();
    }
    store(1, Wait::ForRoom).await;
    client.flush().await.unwrap();

    let leases = [client.lookup(&chain).await, service::claim_as_use(&client, &chain, 1..2).await];
    for (index, lease) in leases.into_iter().enumerate() {
        let chunk = lease.load(index..index + 1).next().await.unwrap();
        assert!(chunk.bytes().unwrap() == payload(prompt, index));
    }
    service::of(&client).generation(&chain).await.unwrap();
    client.status().await.unwrap();
    client.verify(|_, _| {}).await.unwrap();
    client.resize("cpu", 16 << 20, Duration::from_secs(30)).await.unwrap();
    client.resize("absent", 16 << 20, Duration::from_secs(30)).await.unwrap_err();
    client.close().await.unwrap();
}
