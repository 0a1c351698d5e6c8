//! A real Prometheus.

use std::{fs, net::SocketAddr};

use tempfile::TempDir;

use crate::{
    free_port,
    process::{Process, retry},
};

/// A Prometheus on loopback, until it is dropped.
pub struct Prometheus {
    /// Where its API is.
    pub address: SocketAddr,
    _process: Process,
    _folder: TempDir,
}

impl Prometheus {
    /// Starts one from the text of its config, and panics if it refuses that or its rules.
    pub fn start(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("log");
        fs::write(folder.path().join("prometheus.yml"), config).unwrap();
        let (address, process) = retry(|| {
            let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
            let mut command = Process::command("prometheus");
            command.current_dir(&folder).arg(format!("--web.listen-address={address}"));
            let is_ready = || fs::read_to_string(&log).unwrap().contains("Server is ready");
            Process::start(&mut command, &log, is_ready).map(|process| (address, process))
        });
        Self { address, _process: process, _folder: folder }
    }
}
