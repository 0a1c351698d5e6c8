//! A plugin that misbehaves on request.
//!
//! The key of a call's first item spells an order, such as `panic`, padded with zeros.
//! The option `panic_in` names a function outside the calls that is to panic.
//! With the option `able` it behaves, and has every extension.
#![forbid(unsafe_code)]

mod able;

use std::{
    future,
    sync::{Arc, Barrier},
    time::Duration,
};

use kvrack_lock::Mutex;
use kvrack_sdk::{
    Backend, Buffer, BufferMut, Capability, Cursor, Description, Error, ErrorKind, Factory, Found,
    Header, Info, Key, KeyFilter, Page, Purged, Read, Record, Result, Settings, Storage,
    async_trait,
    tokio::{self, sync::Notify},
    tracing,
};

kvrack_sdk::export!({
    // The plugin has its own standard library, whose output the test harness cannot capture.
    std::panic::set_hook(Box::new(|_| ()));
    UnrulyFactory
});

/// Two calls of `block` meet here, from any instances.
static MEETING: Barrier = Barrier::new(2);

struct UnrulyFactory;

#[async_trait]
impl Factory for UnrulyFactory {
    fn name(&self) -> &str {
        "unruly"
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::*;
        &[Segments, Devices, Expiry, Purge, Metrics, Drops, Headers, Wipe]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        assert_ne!(settings.options["panic_in"], "describe", "as ordered");
        Ok(Description::new(Storage::Memory, Default::default()))
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        assert_ne!(settings.options["panic_in"], "open", "as ordered");
        if settings.options["able"] == true {
            return Ok(Arc::new(able::Able::default()));
        }
        Ok(Arc::new(Unruly {
            settings: settings.clone(),
            sources: Mutex::default(),
            targets: Mutex::default(),
            held: Notify::new(),
            last_put: Mutex::default(),
        }))
    }
}

struct Unruly {
    settings: Settings,
    /// Buffers that have left their call, as they would for an I/O thread.
    sources: Mutex<Vec<Buffer>>,
    targets: Mutex<Vec<BufferMut>>,
    held: Notify,
    /// The address of the last payload.
    last_put: Mutex<usize>,
}

fn order(key: &Key) -> &str {
    str::from_utf8(key.as_bytes()).unwrap_or_default().trim_end_matches('\0')
}

impl Unruly {
    async fn obey(&self, key: Key) -> Result<bool> {
        match order(&key) {
            "panic" => panic!("as ordered"),
            "wait, panic" => {
                tokio::time::sleep(Duration::from_millis(1)).await;
                std::panic::panic_any(7)
            }
            "block" => drop(MEETING.wait()),
            "log" => {
                tracing::warn!(answer = 42, "a warning from {}", self.settings.tier);
                tracing::trace!("too fine to be kept");
            }
            "await held" => self.held.notified().await,
            "let go" => {
                self.sources.lock().clear();
                for mut target in self.targets.lock().drain(..) {
                    target.bytes_mut()?.fill(0xAB);
                }
            }
            "fail" => return Err(Error::new(ErrorKind::Full, "no room").with_retryable(false)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    async fn hang<T>(&self) -> T {
        self.held.notify_one();
        future::pending().await
    }
}

#[async_trait]
impl Backend for Unruly {
    fn info(&self) -> Info {
        assert_ne!(self.settings.options["panic_in"], "info", "as ordered");
        Info::new(Storage::Memory)
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let Some(Record { key, payload, .. }) = records.into_iter().next() else { return vec![] };
        *self.last_put.lock() = payload.span().addr().get();
        if order(&key) == "hold, hang" {
            self.sources.lock().push(payload);
            return self.hang().await;
        }
        vec![Ok(())]
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let Some(Read { key, into }) = reads.into_iter().next() else { return vec![] };
        let found = |header: &[u8], buffer, len| {
            vec![Header::new(header).map(|header| Some(Found { header, buffer, len }))]
        };
        match order(&key) {
            "addresses" => {
                let addresses = [*self.last_put.lock(), into.span().addr().get()];
                found(addresses.map(usize::to_le_bytes).as_flattened(), into, 1)
            }
            "another buffer" => found(&[], BufferMut::zeroed(1), 1),
            "hang" => self.hang().await,
            "hold, hang" => {
                self.targets.lock().push(into);
                self.hang().await
            }
            "hold, panic" => {
                self.targets.lock().push(into);
                self.held.notify_one();
                panic!("as ordered")
            }
            _ => vec![Ok(None)],
        }
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let Some(&key) = keys.first() else { return vec![] };
        vec![self.obey(key).await.map(|known| known.then_some(1))]
    }

    async fn remove(&self, _: Vec<Key>) -> Vec<Result<()>> {
        vec![Ok(())]
    }

    async fn scan(&self, _: Cursor) -> Result<Page> {
        Ok(Page::default())
    }

    async fn purge(&self, _: KeyFilter, _: Cursor) -> Result<Purged> {
        panic!("as ordered")
    }

    fn metrics(&self) -> Vec<(String, f64)> {
        panic!("as ordered")
    }
}

impl Drop for Unruly {
    fn drop(&mut self) {
        assert_ne!(self.settings.options["panic_in"], "drop", "as ordered");
    }
}
