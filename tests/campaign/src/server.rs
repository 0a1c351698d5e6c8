//! `kvrack serve` in a process of its own.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use kvrack::{Manager, TierState};
use serde_json::{Value, json};

use crate::{Result, tool, until};

/// The command, and a folder for its config, socket and log.
pub(crate) struct Rig {
    pub(crate) kvrack: PathBuf,
    pub(crate) folder: PathBuf,
}

impl Rig {
    pub(crate) fn socket(&self) -> PathBuf {
        self.folder.join("kv.sock")
    }

    /// Starts a server, and does not wait for it.
    pub(crate) fn launch(&self, tiers: &Value) -> Result<Process> {
        let config = json!({
            "state_dir": "state",
            "server": {"socket": self.socket()},
            "pool": {"staging": "16MiB", "preallocate": true},
            "tiers": tiers,
        });
        let file = self.folder.join("kv.json");
        fs::write(&file, config.to_string())?;
        let log = File::options().create(true).append(true).open(self.folder.join("log"))?;
        let mut command = Command::new(&self.kvrack);
        command.args(["serve", "--config"]).arg(file).env_clear();
        Ok(Process(command.stdout(Stdio::null()).stderr(log).spawn()?))
    }

    /// A server whose tiers have all recovered, and a client of it.
    pub(crate) async fn serve(&self, tiers: &Value) -> Result<(Process, Manager)> {
        let mut server = self.launch(tiers)?;
        until("the server to listen", async || {
            server.check_alive("the server")?;
            Ok(kvrack::connect(self.socket()).await.is_ok())
        })
        .await?;
        let client = kvrack::connect(self.socket()).await?;
        until("the tiers to recover", async || {
            Ok(client.status().await?.tiers.iter().all(|tier| tier.state == TierState::Ready))
        })
        .await?;
        Ok((server, client))
    }
}

/// A child that gets SIGKILL when this drops.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    pub(crate) fn check_alive(&mut self, name: &str) -> Result {
        self.0.try_wait()?.map_or(Ok(()), |status| Err(format!("{name} ended: {status}").into()))
    }

    /// Fails if it has ended by itself.
    pub(crate) fn kill(mut self, name: &str) -> Result {
        self.check_alive(name)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The capacity of [`tiers`].
pub(crate) const CAPACITY: u64 = 32 << 20;

/// A little RAM, over a tier named `files` that gives up its oldest chunks first.
pub(crate) fn tiers(backend: &str, folder: &Path) -> Value {
    let mut options = json!({"path": folder});
    if backend == "disk" {
        options["io"] = json!(if fastrand::bool() { "auto" } else { "threads" });
        options["direct"] = json!(if fastrand::bool() { "auto" } else { "false" });
    } else {
        options["blob_size"] = json!("4MiB");
    }
    let capacity = format!("{CAPACITY} B");
    json!([
        {"type": "cpu", "capacity": "2MiB"},
        {"type": backend, "name": "files", "capacity": capacity, "eviction": "fifo", "options": options},
    ])
}

/// What `du` finds in a folder.
pub(crate) fn usage(folder: &Path) -> Result<u64> {
    let du = tool("du --summarize --block-size=1", &[folder])?;
    Ok(du.split('\t').next().unwrap_or_default().parse()?)
}
