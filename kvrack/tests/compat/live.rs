//! The objects of a bucket and the keys of a Valkey, put back into real servers.

use std::{collections::BTreeMap, fs};

use kvrack::Manager;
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
    async fn host(&self, release: &Release, piece_size: &str) -> (Manager, TempDir) {
        let (mut options, key, value) = match self {
            Self::S3(minio) => (minio.options(), "prefix", "prod/"),
            Self::Valkey(valkey) => (valkey.options(), "piece_size", piece_size),
        };
        options[key] = value.into();
        let state = tempfile::tempdir().unwrap();
        let tier = json!({"type": self.kind(), "lookup_timeout": "1500ms", "options": options});
        let config = release.config(tier, state.path(), &state.path().join("key"));
        (kvrack::builder(config).open().await.unwrap(), state)
    }

    /// Every value, with its metadata, by its name.
    fn read_all(&self) -> BTreeMap<String, (Vec<u8>, Value)> {
        let read = |name: &String| match self {
            Self::Valkey(valkey) => (valkey.read(name), Value::Null),
            Self::S3(minio) => {
                let (bytes, metadata) = minio.read(name);
                (bytes, json!(metadata))
            }
        };
        self.names().into_iter().map(|name| (name.clone(), read(&name))).collect()
    }

    /// Says how many names it had.
    fn empty(&self) -> usize {
        let delete = |name: &&String| match self {
            Self::S3(minio) => minio.delete(name),
            Self::Valkey(valkey) => valkey.delete(name),
        };
        self.names().iter().inspect(delete).count()
    }

    /// Leaves the store empty. The fixture keeps the records of one clear beside its mark, as a
    /// late write would leave them.
    async fn write(&self, release: &Release) {
        let (contents, (host, _state)) =
            (release.contents("remote"), self.host(release, "64KiB").await);
        put(&host, &contents["cleared"]).await;
        host.flush().await.unwrap();
        let mut values = self.read_all();
        host.clear_shared(scope(&json!({"salt": contents["cleared"]["namespace"]["salt"]})))
            .await
            .unwrap();
        for prompt in list(&contents["prompts"]) {
            put(&host, prompt).await;
        }
        host.close().await.unwrap();
        values.extend(self.read_all());
        let folder = release.create(self.kind());
        let save = |(number, (name, (bytes, metadata)))| {
            let file = format!("{number}.bin");
            fs::write(folder.join(&file), bytes).unwrap();
            json!({"name": name, "file": file, "metadata": metadata})
        };
        let index: Value = values.into_iter().enumerate().map(save).collect();
        fs::write(folder.join("index.json"), format!("{index:#}\n")).unwrap();
        self.empty();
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
        let (contents, (host, _state)) =
            (release.contents("remote"), self.host(release, "1MiB").await);
        if let Some(prompt) = contents.get("cleared") {
            assert_held(&host, prompt, false).await;
        }
        for (prompt, target) in list(&contents["prompts"]).iter().zip(list(&contents["clears"])) {
            assert_held(&host, prompt, true).await;
            host.clear_shared(scope(target)).await.unwrap();
        }
        host.close().await.unwrap();
        assert_eq!(self.empty(), 1, "only the marks are left");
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
