//! The objects of a bucket and the keys of a Valkey, put back into real servers.

use std::fs;

use kvrack::{Config, Manager};
use kvrack_test_servers::{Minio, Valkey};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    prompt::{assert_held, put, scope},
    release::{Release, list, text},
};

enum Store {
    S3(Minio),
    Valkey(Valkey),
}

impl Store {
    fn each() -> [Self; 2] {
        [Self::S3(Minio::start()), Self::Valkey(Valkey::start())]
    }

    fn kind(&self) -> &'static str {
        if matches!(self, Self::S3(_)) { "s3" } else { "valkey" }
    }

    /// Without what start-up writes for a moment to try its rights.
    fn names(&self) -> Vec<String> {
        let names = match self {
            Self::S3(minio) => minio.names(),
            Self::Valkey(valkey) => valkey.names(),
        };
        names.into_iter().filter(|name| !name.contains("probe")).collect()
    }

    /// A host that has only this tier. With `piece_size` a short chunk is split too.
    async fn host(&self, piece_size: &str) -> (Manager, TempDir) {
        let (mut options, key, value) = match self {
            Self::S3(minio) => (minio.options(), "prefix", "prod/"),
            Self::Valkey(valkey) => (valkey.options(), "piece_size", piece_size),
        };
        options[key] = value.into();
        let state = tempfile::tempdir().unwrap();
        let tier = json!({"type": self.kind(), "lookup_timeout": "1500ms", "options": options});
        let config =
            json!({"state_dir": state.path(), "pool": {"staging": "8MiB"}, "tiers": [tier]});
        (kvrack::builder(Config::from_value(config).unwrap()).open().await.unwrap(), state)
    }

    /// Leaves the store empty.
    async fn write(&self, release: &Release) {
        let (folder, (host, _state)) = (release.create(self.kind()), self.host("64KiB").await);
        for prompt in list(&release.contents("remote")["prompts"]) {
            put(&host, prompt).await;
        }
        host.flush().await.unwrap();
        let save = |(number, name): (usize, &String)| {
            let mut entry = json!({"name": name, "file": format!("{number}.bin")});
            let bytes = match self {
                Self::Valkey(valkey) => valkey.on_node(0, &format!("GET {name}")),
                Self::S3(minio) => {
                    let (bytes, metadata) = minio.read(name);
                    entry["metadata"] = json!(metadata);
                    bytes
                }
            };
            fs::write(folder.join(text(&entry["file"])), bytes).unwrap();
            entry
        };
        let index: Value = self.names().iter().enumerate().map(save).collect();
        fs::write(folder.join("index.json"), format!("{index:#}\n")).unwrap();
        host.clear_shared(kvrack::Scope::All).await.unwrap();
        host.close().await.unwrap();
    }

    /// Loads every record, and then removes them by their model and their tenant.
    async fn check(&self, release: &Release) {
        assert_eq!(self.names(), [""; 0]);
        for entry in list(&release.json(&format!("{}/index.json", self.kind()))) {
            let name = text(&entry["name"]);
            let bytes = fs::read(release.path(self.kind()).join(text(&entry["file"]))).unwrap();
            match self {
                Self::Valkey(valkey) => valkey.write(name, &bytes),
                Self::S3(minio) => {
                    minio.put(name, bytes, serde_json::from_value(entry["metadata"].clone()).ok());
                }
            }
        }
        let (contents, (host, _state)) = (release.contents("remote"), self.host("1MiB").await);
        for (prompt, target) in list(&contents["prompts"]).iter().zip(list(&contents["clears"])) {
            assert_held(&host, prompt, true).await;
            host.clear_shared(scope(target)).await.unwrap();
        }
        assert_eq!(self.names(), [""; 0]);
        host.close().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_remote_records_of_every_release_load_and_can_be_cleared() {
    for store in Store::each() {
        for release in Release::all() {
            store.check(&release).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn remote_records_written_now_pass_the_same_checks() {
    let release = Release::draft();
    for store in Store::each() {
        store.write(&release).await;
        store.check(&release).await;
    }
}
