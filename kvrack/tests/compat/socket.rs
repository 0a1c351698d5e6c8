//! Plays a recorded client's bytes to this build's server.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    net::Shutdown,
    os::unix::{fs::FileExt, net::UnixStream},
    time::Duration,
};

use rustix::process::{PidfdFlags, getpid, pidfd_open};
use serde_json::Value;

use crate::{
    prompt::{assert_held, payload},
    recorder,
    release::{Release, assert_covers, list, number},
    rig::Rig,
    wire::{CLIENT, Message, messages},
};

/// What the server sends when it sees fit.
const NEWS: [&str; 4] = ["segment", "retired", "pool", "progress"];
/// What may differ from run to run, or from release to release.
const FREE: [&str; 9] = [
    "epoch",
    "patience_ms",
    "server",
    "config_digest",
    "segment",
    "offset",
    "cleared",
    "status",
    "message",
];

struct Connection {
    stream: UnixStream,
    segments: HashMap<usize, File>,
    /// The exchanges whose grants are to be filled.
    stores: HashSet<u64>,
    /// Replies that came before their turn.
    early: Vec<Message>,
}

impl Connection {
    fn open(rig: &Rig) -> Self {
        let stream = UnixStream::connect(rig.socket()).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self { stream, segments: HashMap::new(), stores: HashSet::new(), early: Vec::new() }
    }

    fn send(&mut self, mut request: Message) {
        match request.parts() {
            (_, name, _) if name == "hello" => {
                request.file = pidfd_open(getpid(), PidfdFlags::empty()).ok();
            }
            (id, name, _) if name == "store" => drop(self.stores.insert(id)),
            _ => {}
        }
        request.send(&self.stream);
    }

    /// Takes in one message, unless the server has hung up.
    fn receive(&mut self) -> Option<()> {
        let message = Message::receive(&self.stream)?;
        let (_, name, fields) = message.parts();
        if name == "segment" {
            self.segments.insert(number(&fields["segment"]), message.file.unwrap().into());
        } else if !NEWS.contains(&name.as_str()) {
            self.early.push(message);
        }
        Some(())
    }

    fn expect(&mut self, recorded: &Message, prompt: &Value) {
        let (id, name, old) = recorded.parts();
        if NEWS.contains(&name.as_str()) {
            return;
        }
        let (_, new_name, new) = loop {
            match self.early.iter().position(|reply| reply.parts().0 == id) {
                Some(at) => break self.early.remove(at).parts(),
                None => self.receive().unwrap_or_else(|| panic!("no {name} came for {id}")),
            }
        };
        let body = |name, fields| Value::from_iter([(name, fields)]);
        assert_covers(&body(new_name, new.clone()), &body(name, old), &FREE);
        for grant in new.get("grants").into_iter().flat_map(list) {
            let file = &self.segments[&number(&grant["segment"])];
            let (at, bytes) = (number(&grant["offset"]), payload(prompt, number(&grant["index"])));
            if self.stores.contains(&id) {
                file.write_all_at(&bytes, at as u64).unwrap();
            } else {
                let mut read = vec![0; bytes.len()];
                file.read_exact_at(&mut read, at as u64).unwrap();
                assert!(read == bytes, "{grant}");
            }
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn check(release: &Release) {
    let contents = release.contents("socket");
    let (rig, prompt) = (Rig::with(contents["config"].clone()), &contents["prompt"]);
    let (_server, mut connections) = (rig.serve(), HashMap::new());
    for (sender, number, message) in
        messages(&fs::read(release.path("socket/exchange.bin")).unwrap())
    {
        let connection = connections.entry(number).or_insert_with(|| Connection::open(&rig));
        match sender {
            CLIENT => connection.send(message),
            _ => connection.expect(&message, prompt),
        }
    }
    // A request that has no reply would have left an error, if it was not understood.
    let mut engine = connections.remove(&b'0').unwrap();
    let _ = engine.stream.shutdown(Shutdown::Write);
    while engine.receive().is_some() {}
    assert_eq!(engine.early.iter().map(Message::parts).collect::<Vec<_>>(), []);
    assert_held(&rig.connect().await, prompt, true).await;

    fs::copy(release.path("socket/trace.jsonl"), rig.path("old.jsonl")).unwrap();
    let report = rig.run("kvrack replay old.jsonl -c kv.yaml --chunk-bytes 4096 --json", 0);
    assert_covers(&serde_json::from_str(&report).unwrap(), &contents["trace"], &[]);
}

#[test]
fn the_client_of_every_release_is_served_and_its_trace_replays() {
    Release::all().iter().for_each(check);
}

#[test]
fn an_exchange_written_now_passes_the_same_checks() {
    let release = Release::draft();
    recorder::write(&release);
    check(&release);
}
