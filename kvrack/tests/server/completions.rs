//! What an engine knows of a request reaches the policies of its server.

use std::{sync::mpsc, time::Duration};

use kvrack::{
    Key, Namespace,
    backend::{Candidate, ChunkId, Completion, EvictionPolicy, Reason},
};
use kvrack_connector::engine::{Geometry, Group, Kind, Prompt, Ranks, Scheduler};
use kvrack_manager::Config;
use kvrack_server::{Server, Socket};
use serde_json::json;
use tokio::runtime::Handle;

use crate::rig::{Rig, eventually};

/// Tells of the last key of each lookup, and of each completion with its lengths.
struct Spy(mpsc::Sender<(Key, Option<[u32; 2]>)>);

impl EvictionPolicy for Spy {
    fn look_up(&mut self, keys: &[Key], _: Duration) {
        self.0.send((keys[keys.len() - 1], None)).unwrap();
    }

    fn complete(&mut self, request: &Completion, _: Duration) {
        self.0.send((request.key, Some([request.prompt_tokens, request.output_tokens]))).unwrap();
    }

    fn insert(&mut self, _: &Candidate, _: Duration) {}

    fn touch(&mut self, _: &[ChunkId], _: Duration) {}

    fn victim(&mut self, _: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        None
    }

    fn remove(&mut self, _: ChunkId, _: Reason, _: Duration) {}
}

#[tokio::test]
async fn a_completion_names_the_last_key_of_the_requests_lookup() {
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "capacity": "4MiB", "eviction": "spy"}]}));
    let config = Config::load_with(Some(&rig.path("kv.yaml")), [("", ""); 0]).unwrap();
    let (told, heard) = mpsc::channel();
    let builder =
        kvrack::builder(config.clone()).policy("spy", move || Box::new(Spy(told.clone())));
    let socket = Socket::claim(&config.server).await.unwrap();
    let server = Server::new(socket, builder.open().await.unwrap(), &config).unwrap();
    tokio::spawn(server.run(std::future::pending()));

    let geometry = Geometry::new(&[Group::new(Kind::Full, 4)], Ranks::new(1, 1), None).unwrap();
    let (client, namespace) = (rig.connect().await, Namespace::builder("m"));
    let mut scheduler = Scheduler::new(client, Handle::current(), namespace, geometry).unwrap();
    scheduler.arrive("r", Some(Prompt::new(vec![7; 12]))).unwrap();
    let (key, _) = eventually(async || heard.try_recv().ok()).await;
    scheduler.extend("r", &[8; 5]);
    scheduler.complete(scheduler.completion("r", 12, 5).unwrap());
    assert_eq!(eventually(async || heard.try_recv().ok()).await, (key, Some([12, 5])));
}
