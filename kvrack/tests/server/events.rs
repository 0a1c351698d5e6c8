//! A snapshot and the events after it give the cache's contents, whatever happens meanwhile.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use kvrack::{Manager, Scope, mock::Mock};
use kvrack_manager::service::Notice;
use kvrack_server::Follower;
use serde_json::{Value, json};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    raw::Raw,
    rig::{Process, Rig, eventually, get, prompt, put},
};

/// What a follower believes. It accepts no gap, no store of what it has and no removal of what it
/// lacks.
#[derive(Default)]
struct Mirror {
    chunks: BTreeSet<(String, String)>,
    sequence: u64,
    still_to_list: usize,
    lost: u64,
}

impl Mirror {
    fn apply(&mut self, notice: Notice) {
        assert_eq!(matches!(notice, Notice::Held(_)), self.still_to_list > 0, "{notice:?}");
        match notice {
            Notice::Snapshot { sequence, chunks } => {
                self.chunks.clear();
                (self.sequence, self.still_to_list) = (sequence, chunks);
            }
            Notice::Held(chunk) => {
                self.still_to_list -= 1;
                assert!(self.chunks.insert((chunk.tier, chunk.key)));
            }
            Notice::Stored { sequence, chunk } => {
                self.advance(1, sequence);
                assert!(self.chunks.insert((chunk.tier, chunk.key)));
            }
            Notice::Removed { sequence, chunk, .. } => {
                self.advance(1, sequence);
                assert!(self.chunks.remove(&(chunk.tier, chunk.key)));
            }
            Notice::Lost { sequence, count } => {
                self.advance(count, sequence);
                self.lost += count;
            }
        }
    }

    fn advance(&mut self, by: u64, to: u64) {
        self.sequence += by;
        assert_eq!(self.sequence, to);
    }

    async fn read(&mut self, follower: &mut Follower) {
        let notices = eventually(async || Some(follower.next().await.unwrap())).await;
        notices.into_iter().for_each(|notice| self.apply(notice));
    }

    async fn catch_up(&mut self, follower: &mut Follower, sequence: u64) {
        while self.sequence < sequence || self.still_to_list > 0 {
            self.read(follower).await;
        }
    }

    fn keys_in(&self, tier: &str) -> Vec<String> {
        self.chunks.iter().filter(|chunk| chunk.0 == tier).map(|chunk| chunk.1.clone()).collect()
    }
}

/// A new follower, and its mirror after the first batch.
async fn follow(rig: &Rig) -> (Follower, Mirror) {
    let mut follower = Follower::connect(&rig.socket(), true).await.unwrap();
    let mut mirror = Mirror::default();
    mirror.read(&mut follower).await;
    (follower, mirror)
}

async fn latest(rig: &Rig) -> u64 {
    follow(rig).await.1.sequence
}

fn records(mock: &Mock) -> Vec<String> {
    mock.keys().iter().map(ToString::to_string).collect()
}

/// Stores, promotes, evicts and clears until it is told to stop.
async fn churn(client: Manager, name: u64, rounds: watch::Sender<u64>, stop: watch::Receiver<()>) {
    let mut random = fastrand::Rng::with_seed(name);
    while stop.has_changed().is_ok() {
        let model = random.u32(..600).to_string();
        match random.u8(..10) {
            0 => client.clear(Scope::Model(model)).await.unwrap(),
            1..4 => drop(get(&client, &prompt(&model, 32)).await),
            _ => drop(put(&client, &prompt(&model, 32), 4096).await),
        }
        rounds.send_modify(|rounds| *rounds += 1);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn followers_that_join_during_work_all_end_with_what_the_backend_holds() {
    let rig = Rig::with(json!({"tiers": [
        {"type": "cpu", "capacity": "1MiB", "eviction": "lru"},
        {"type": "slow", "capacity": "24MiB", "eviction": "lru"},
    ]}));
    let (mock, client) = (Mock::new("slow"), async || rig.connect().await);
    rig.embed(&mock).await;
    // A snapshot of this many takes several strides.
    put(&client().await, &prompt("first", 6000), 4096).await;

    let ((rounds, mut done), (stop, stopped)) = (watch::channel(0), watch::channel(()));
    let (mut workers, mut followers) = (JoinSet::new(), Vec::new());
    for name in 0..3 {
        workers.spawn(churn(client().await, name, rounds.clone(), stopped.clone()));
    }
    drop(rounds);
    for _ in 0..12 {
        let due = *done.borrow() + 5;
        done.wait_for(|rounds| *rounds >= due).await.unwrap();
        followers.push(follow(&rig).await);
    }
    drop(stop);
    workers.join_all().await;
    let client = client().await;
    client.flush().await.unwrap();

    let (end, status) = (latest(&rig).await, client.status().await.unwrap());
    for (mut follower, mut mirror) in followers {
        mirror.catch_up(&mut follower, end).await;
        assert!(mirror.keys_in("slow") == records(&mock));
        assert_eq!(mirror.keys_in("cpu").len() as u64, status.tiers[0].chunks);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_that_does_not_read_stops_no_store_and_is_told_what_it_has_lost() {
    let rig =
        Rig::with(json!({"tiers": [{"type": "only", "capacity": "1MiB", "eviction": "fifo"}]}));
    let mock = Mock::new("only");
    rig.embed(&mock).await;
    let client = rig.connect().await;
    let (mut follower, mut mirror) = follow(&rig).await;
    let mut bare = Raw::greet(&rig.socket(), None);
    let ask = json!({"events": {"snapshot": false}});
    bare.send(1, ask.clone(), None);
    bare.ask(2, json!({"ping": {}}), None);
    put(&client, &prompt("first", 1), 4096).await;
    assert_eq!(bare.receive().unwrap()["events"]["events"][0]["sequence"], 1);

    for model in 0..260 {
        assert_eq!(put(&client, &prompt(&model.to_string(), 128), 4096).await, 128);
    }
    client.flush().await.unwrap();
    let end = latest(&rig).await;
    assert!(end > 65_537, "{end}");

    mirror.catch_up(&mut follower, end).await;
    assert_eq!((mirror.lost, mirror.keys_in("only")), (end, records(&mock)));
    let lost = json!([{"event": "lost", "sequence": end, "count": end - 1}]);
    assert_eq!(bare.ask(1, ask, None)["events"]["events"], lost);

    client.clear(Scope::All).await.unwrap();
    mirror.catch_up(&mut follower, latest(&rig).await).await;
    assert_eq!((mirror.lost, mirror.chunks.len()), (end, 0));
}

#[tokio::test]
async fn the_command_prints_a_snapshot_and_then_each_change_until_the_server_stops() {
    let tier = "hot\u{202e}";
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "name": tier, "capacity": "8MiB"}]}));
    assert!(rig.run("kvrack events -c kv.yaml", 1).contains("no server is running"));
    let (server, client) = (rig.serve(), rig.connect().await);
    let (old, new) = (prompt("old", 1), prompt("new", 1));
    put(&client, &old, 4096).await;
    assert_eq!(
        rig.run("kvrack events -c kv.yaml --no-follow", 0),
        format!("1 snapshot of 1 chunks\n- held {} 4096 hot\\u{{202e}}\n", old.keys()[0])
    );

    let mut command = rig.command("kvrack events -c kv.yaml --json");
    let mut events =
        Process(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(events.0.stdout.take().unwrap()).lines().map(|line| {
        let line = line.unwrap();
        assert!(line.is_ascii());
        serde_json::from_str::<Value>(&line).unwrap()
    });
    assert_eq!(lines.next().unwrap(), json!({"event": "snapshot", "sequence": 1, "chunks": 1}));
    get(&client, &old).await;
    put(&client, &new, 8192).await;
    client.clear(Scope::Model("old".into())).await.unwrap();
    let [old, new] = [old, new].map(|chain| chain.keys()[0].to_string());
    let expected = [
        json!({"event": "held", "tier": tier, "key": old, "bytes": 4096}),
        json!({"event": "stored", "sequence": 2, "tier": tier, "key": new, "bytes": 8192}),
        json!({"event": "removed", "sequence": 3, "tier": tier, "key": old, "bytes": 4096, "reason": "cleared"}),
    ];
    assert_eq!(lines.by_ref().take(3).collect::<Vec<_>>(), expected);

    assert!(server.terminate().success());
    let mut said = String::new();
    events.0.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert_eq!((lines.next(), &*said), (None, "error: the server has stopped\n"));
    assert_eq!(events.0.wait().unwrap().code(), Some(1));
}

#[tokio::test]
async fn without_a_snapshot_it_prints_only_changes_and_it_ends_when_its_reader_has_left() {
    let rig = Rig::new();
    let (_server, client) = (rig.serve(), rig.connect().await);
    put(&client, &prompt("old", 1), 4096).await;
    let mut command = rig.command("kvrack events -c kv.yaml --no-snapshot");
    let _saved = Process(command.stdout(File::create(rig.path("out")).unwrap()).spawn().unwrap());
    let mut unread = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    drop(unread.0.stdout.take());

    let mut models = 0..;
    let (status, text) = eventually(async || {
        put(&client, &prompt(&models.next()?.to_string(), 1), 4096).await;
        let text = fs::read_to_string(rig.path("out")).ok().filter(|it| it.ends_with('\n'))?;
        Some((unread.0.try_wait().unwrap()?, text))
    })
    .await;
    assert!(status.success());
    assert!(text.contains(" stored ") && !text.contains("snapshot") && !text.contains("held"));
}
