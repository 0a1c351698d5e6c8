//! Tests against real servers, and what they share.

mod cluster;
mod conformance;
mod outage;
mod pieces;
mod start;

use std::sync::Arc;

use kvrack_backend::{Backend, BufferMut, Factory, Header, Key, Read, Record, Result, Settings};
use kvrack_test_servers::Valkey;
use kvrack_valkey::ValkeyFactory;
use serde_json::{Value, json};

/// A payload of this length takes four keys in a tier from [`open`].
const SPLIT: usize = 200_000;

fn small_pieces(server: &Valkey, more: Value) -> Settings {
    let options = crate::settings(server.options(), json!({"piece_size": "64KiB"})).options;
    crate::settings(options, more)
}

async fn open(server: &Valkey, more: Value) -> Arc<dyn Backend> {
    ValkeyFactory.open(&small_pieces(server, more)).await.unwrap()
}

fn key(number: u8) -> Key {
    Key::new([number; 32])
}

fn payload(version: u8, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 ^ version).collect()
}

fn record(number: u8, version: u8, len: usize) -> Record {
    let header = Header::new(&[version]).unwrap();
    Record { key: key(number), header, payload: payload(version, len).into() }
}

async fn put(backend: &dyn Backend, number: u8, len: usize) -> Result<()> {
    backend.put(vec![record(number, 0, len)]).await.remove(0)
}

/// The length of the record, whose bytes must be those of the version in its header.
async fn get(backend: &dyn Backend, number: u8) -> Result<Option<usize>> {
    let read = Read { key: key(number), into: BufferMut::zeroed(SPLIT) };
    Ok(backend.get(vec![read]).await.remove(0)?.map(|found| {
        let expected = payload(found.header.as_bytes()[0], found.len);
        assert!(found.buffer.bytes().unwrap()[..found.len] == expected, "wrong bytes");
        found.len
    }))
}

async fn contains(backend: &dyn Backend, number: u8) -> Result<Option<usize>> {
    backend.contains(vec![key(number)]).await.remove(0)
}
