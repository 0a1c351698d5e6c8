//! The headers of a prompt's records, as the manager meets them at recovery and in a load.
#![no_main]

use std::{path::Path, sync::LazyLock};

use kvrack::{Chain, Manager, Namespace, Result, Scope, Wait, mock::Mock};
use kvrack_backend::{Cursor, Factory, Header, Record, Settings};
use kvrack_fuzz::{Edit, block_on, config, edit};
use kvrack_kernels::checksum;
use serde_json::json;

const PAYLOADS: [[u8; 100]; 3] = [[1; 100], [2; 100], [3; 100]];

/// The headers that a manager writes, in the order of the chain.
static HEADERS: LazyLock<Vec<Header>> = LazyLock::new(|| {
    let mock = Mock::new("mock").persistent();
    block_on(async {
        let folder = tempfile::tempdir().unwrap();
        let manager = open(&mock, folder.path()).await.unwrap();
        assert_eq!(manager.put(&chain(), &PAYLOADS, Wait::ForRoom).await, Ok(PAYLOADS.len()));
        manager.close().await.unwrap();
        let backend = mock.open(&Settings::new("fuzz", None, json!({}))).await.unwrap();
        let listings = backend.scan(Cursor::default()).await.unwrap().listings;
        let header = |key| listings.iter().find(|it| it.key == key).unwrap().header.clone();
        chain().keys().iter().copied().map(header).collect()
    })
});

fn chain() -> Chain {
    Namespace::builder("model").chunk_tokens(1).build().unwrap().chain(&[1, 2, 3]).unwrap()
}

async fn open(mock: &Mock, folder: &Path) -> Result<Manager> {
    kvrack::builder(config(folder)).backend(mock.clone()).open().await
}

/// The record at `index`, with its header edited and, if `len` says so, of another length.
fn record(index: usize, len: Option<u8>, edits: &[Edit]) -> Record {
    let (key, header) = (chain().keys()[index], HEADERS[index].as_bytes());
    let mut fields = header[..header.len() - 8].to_vec();
    edit(&mut fields, edits);
    fields.resize(len.map_or(fields.len(), usize::from).min(Header::MAX_LEN - 8), 0);
    fields.extend(checksum(&[key.as_bytes(), &fields]).to_le_bytes());
    Record { key, header: Header::new(&fields).unwrap(), payload: PAYLOADS[index].to_vec().into() }
}

async fn load(manager: &Manager) -> usize {
    let mut buffers = [[0; 100]; 3];
    let loaded = manager.lookup(&chain()).await.read_into(&mut buffers).await.unwrap();
    assert_eq!(buffers[..loaded], PAYLOADS[..loaded]);
    loaded
}

libfuzzer_sys::fuzz_target!(|input: [(Option<u8>, Vec<Edit>); 3]| {
    let records = input.iter().enumerate().map(|(index, (len, edits))| record(index, *len, edits));
    let (records, mock) = (records.collect(), Mock::new("mock").persistent());
    let folder = tempfile::tempdir().unwrap();
    block_on(async {
        let backend = mock.open(&Settings::new("fuzz", None, json!({}))).await.unwrap();
        assert!(backend.put(records).await.iter().all(Result::is_ok));
        backend.close().await.unwrap();
        let manager = match open(&mock, folder.path()).await {
            Ok(manager) => manager,
            Err(error) => return assert_eq!(error.kind(), kvrack::ErrorKind::Incompatible),
        };
        load(&manager).await;
        manager.put(&chain(), &PAYLOADS, Wait::ForRoom).await.unwrap();
        load(&manager).await;
        manager.clear(Scope::All).await.unwrap();
        manager.close().await.unwrap();
    });
});
