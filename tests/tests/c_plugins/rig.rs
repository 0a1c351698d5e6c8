//! A manager with a small `cpu` tier over a plugin in C.

use std::{fs, path::Path, time::Duration};

use kvrack::{Config, Manager, TierStatus};
use kvrack_tests::{c, prompts};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tokio::sync::Mutex;

/// The conformance suite counts second completions in the whole process, so none may come beside it.
pub(crate) static SECOND_COMPLETIONS: Mutex<()> = Mutex::const_new(());

/// Opens a config file in `folder`, with a `cpu` tier of 1 MiB before any that `config` has.
pub(crate) async fn open(folder: &Path, mut config: Value) -> kvrack::Result<Manager> {
    config["tiers"].as_array_mut().unwrap().insert(0, json!({"type": "cpu", "capacity": "1MiB"}));
    (config["state_dir"], config["pool"]) = (json!("state"), json!({"staging": "8MiB"}));
    let file = folder.join("kv.yaml");
    fs::write(&file, config.to_string()).unwrap();
    kvrack::builder(Config::load_with(Some(&file), [("", ""); 0])?).open().await
}

pub(crate) struct Rig {
    pub(crate) manager: Manager,
    _folder: TempDir,
}

impl Rig {
    pub(crate) async fn new(quirk: &str) -> Self {
        Self::with(quirk, json!({"capacity": "64MiB"})).await
    }

    pub(crate) async fn with(quirk: &str, mut tier: Value) -> Self {
        let folder = tempdir().unwrap();
        tier["library"] = json!(c::backend(folder.path(), quirk));
        let manager = open(folder.path(), json!({"tiers": [tier]})).await.unwrap();
        Self { manager, _folder: folder }
    }

    pub(crate) async fn store(&self, prompt: u32) {
        assert_eq!(prompts::store(&self.manager, prompt).await.unwrap(), prompts::CHUNKS);
        self.manager.flush().await.unwrap();
    }

    /// How many chunks load of a prompt that only the plugin still has.
    pub(crate) async fn load_from_plugin(&self) -> usize {
        // The later two overfill the `cpu` tier.
        for prompt in [1, 11, 12] {
            self.store(prompt).await;
        }
        prompts::load(&self.manager, 1).await.unwrap()
    }

    /// The plugin's tier.
    pub(crate) async fn tier(&self) -> TierStatus {
        self.manager.status().await.unwrap().tiers.remove(1)
    }
}

/// Asks until the answer is yes. The deadline only ends a test that has failed.
pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let asking = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), asking).await.unwrap();
}
