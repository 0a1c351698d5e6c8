//! A reload and a take-over beside a backend whose writes never end, not even when it is closed.

use std::{future::pending, path::PathBuf, process::Command, sync::Arc};

use kvrack::{
    Builder, Config, Error, Key, Result,
    backend::{
        Backend, Cursor, Description, Factory, Found, Info, Page, Read, Record, Settings, Storage,
        async_trait,
    },
};
use kvrack_server::{Program, Server, Socket};
use serde_json::json;

use crate::{
    reloading::{TAKE_OVER, chunks, ram},
    rig::{CHUNK, Rig, get, prompt, put},
};

struct Stuck;

#[async_trait]
impl Factory for Stuck {
    fn name(&self) -> &str {
        "stuck"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Description::new(Storage::Memory, settings.options()?.finish()?))
    }

    async fn open(&self, _settings: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self))
    }
}

#[async_trait]
impl Backend for Stuck {
    fn info(&self) -> Info {
        Info::new(Storage::Memory)
    }

    async fn put(&self, _records: Vec<Record>) -> Vec<Result<()>> {
        pending().await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        reads.iter().map(|_| Ok(None)).collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        vec![Ok(None); keys.len()]
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        vec![Ok(()); keys.len()]
    }

    async fn scan(&self, _cursor: Cursor) -> Result<Page> {
        Ok(Page { listings: Vec::new(), next: None })
    }
}

/// A server in this process, with its config's file.
struct InProcess(PathBuf);

impl Program for InProcess {
    fn config(&self) -> Result<Config> {
        Config::load_with(Some(&self.0), [("", ""); 0])
    }

    fn builder(&self, config: Config) -> Builder {
        kvrack::builder(config).backend(Stuck)
    }

    fn successor(&self) -> Result<Command> {
        Err(Error::input("a test is not upgraded"))
    }

    fn upgraded(&self, _pid: u32) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_hangs_stops_a_take_over_and_a_reload_can_remove_its_tier() {
    let stuck = json!({"type": "stuck", "capacity": "8MiB", "timeout": "200ms"});
    let rig = Rig::with(json!({"tiers": [ram("8MiB"), stuck]}));
    let program = InProcess(rig.path("kv.yaml"));
    let config = program.config().unwrap();
    let socket = Socket::claim(&config.server).await.unwrap();
    let manager = program.builder(config.clone()).open().await.unwrap();
    let server = Server::new(socket, manager, &config).unwrap();
    tokio::spawn(server.restartable(program, false).run(pending()));
    let (client, chain) = (rig.connect().await, prompt("m", 4));
    put(&client, &chain, CHUNK).await;

    rig.write_config("kv.yaml", json!({}));
    assert!(
        rig.run(&format!("timeout 30 {TAKE_OVER}"), 1).contains("it has calls that have not ended")
    );
    assert_eq!(kvrack_server::reload(&rig.socket()).await.unwrap().removed, ["stuck"]);
    assert_eq!((chunks(&rig).await, get(&client, &chain).await), (vec![4], 4));
}
