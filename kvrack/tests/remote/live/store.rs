//! The servers behind one interface.

use std::{
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use kvrack_test_servers::{Minio, Valkey};
use serde_json::{Value, json};

use crate::host::with;

pub(super) enum Store {
    Minio(Minio),
    Valkey(Valkey),
}

macro_rules! on_server {
    ($store:expr, $($call:tt)*) => {
        match $store {
            Store::Minio(server) => server.$($call)*,
            Store::Valkey(server) => server.$($call)*,
        }
    };
}

impl Store {
    pub(super) fn minio() -> Self {
        Self::Minio(Minio::start())
    }

    pub(super) fn valkey() -> Self {
        Self::Valkey(Valkey::start())
    }

    pub(super) fn cluster() -> Self {
        Self::Valkey(Valkey::cluster())
    }

    pub(super) fn kind(&self) -> &'static str {
        if matches!(self, Self::Minio(_)) { "s3" } else { "valkey" }
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self, Self::Valkey(server) if server.on_each::<String>("PING").len() > 1)
    }

    pub(super) fn tier(&self) -> Value {
        self.tier_with(json!({}))
    }

    pub(super) fn tier_with(&self, options: Value) -> Value {
        json!({"type": self.kind(), "options": with(on_server!(self, options()), options)})
    }

    pub(super) fn port(&self) -> u16 {
        on_server!(self, port())
    }

    pub(super) fn stop(&mut self) {
        on_server!(self, stop());
    }

    pub(super) fn restart(&mut self) {
        on_server!(self, restart());
    }

    /// Sorted, and without what start-up writes for a moment to try its rights.
    pub(super) fn names(&self) -> Vec<String> {
        on_server!(self, names()).into_iter().filter(|name| !name.contains("probe")).collect()
    }

    /// Returns once its names are as wanted.
    pub(super) fn wait_for(&self, holds: impl Fn(&[String]) -> bool) {
        let start = Instant::now();
        while !holds(&self.names()) {
            assert!(start.elapsed() < super::PATIENCE, "the store has only {:?}", self.names());
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub(super) fn delete(&self, name: &str) {
        on_server!(self, delete(name));
    }

    /// All that a reader of the store can see: every name, value and piece of metadata.
    pub(super) fn contents(&self) -> Vec<u8> {
        let read = |name: String| match self {
            Self::Valkey(server) => [server.read(&name), name.into()].concat(),
            Self::Minio(server) => {
                let (bytes, metadata) = server.read(&name);
                let header = metadata.unwrap()["kvrack"].replace("v1:", "");
                [bytes, STANDARD.decode(header).unwrap(), name.into()].concat()
            }
        };
        self.names().into_iter().flat_map(read).collect()
    }

    pub(super) fn damage(&self, name: &str) {
        on_server!(self, damage(name));
    }

    pub(super) fn write(&self, name: &str, bytes: &[u8]) {
        on_server!(self, write(name, bytes));
    }
}
