//! A map from keys to buffers, and to the headers of the few that have one.

use kvrack_backend::{Buffer, Header, Key};
use kvrack_collections::KeyMap;

#[derive(Default)]
pub(crate) struct Records {
    pub(crate) payloads: KeyMap<Buffer>,
    /// Those that are not empty. The manager gives a linked tier only empty ones.
    headers: KeyMap<Header>,
}

impl Records {
    pub(crate) fn insert(&mut self, key: Key, header: Header, payload: Buffer) {
        self.payloads.insert(*key.as_bytes(), payload);
        if header == Header::default() {
            self.headers.remove(key.as_bytes());
        } else {
            self.headers.insert(*key.as_bytes(), header);
        }
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        self.payloads.remove(key.as_bytes());
        self.headers.remove(key.as_bytes());
    }

    pub(crate) fn payload(&self, key: &Key) -> Option<&Buffer> {
        self.payloads.get(key.as_bytes())
    }

    pub(crate) fn header(&self, key: &Key) -> Header {
        self.headers.get(key.as_bytes()).cloned().unwrap_or_default()
    }
}
