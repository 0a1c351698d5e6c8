//! The files of a small store, and what a backend must do on whatever they have been turned into.

use std::{fs, path::Path, sync::Arc};

use kvrack_backend::{
    Backend, BufferMut, Cursor, Factory, Header, Key, Read, Record, Result, Settings,
};
use serde_json::json;

use crate::block_on;

/// Each file's name and bytes.
#[derive(Clone)]
pub struct Files(Vec<(String, Vec<u8>)>);

impl Files {
    /// What `factory` leaves after six records have been stored, and one of them removed.
    pub fn of(factory: &dyn Factory) -> Self {
        let folder = tempfile::tempdir().unwrap();
        block_on(async {
            let backend = open(factory, folder.path()).await.unwrap();
            assert!(backend.put((1..=6).map(record).collect()).await.iter().all(Result::is_ok));
            backend.remove(vec![record(3).key]).await.remove(0).unwrap();
            backend.flush().await.unwrap();
            backend.close().await.unwrap();
        });
        let files = fs::read_dir(&folder).unwrap().map(|it| it.unwrap());
        let read = |it: fs::DirEntry| {
            (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap())
        };
        Self(files.map(read).collect())
    }

    /// The file whose name ends so.
    pub fn file(&mut self, ending: &str) -> &mut Vec<u8> {
        &mut self.0.iter_mut().find(|(name, _)| name.ends_with(ending)).unwrap().1
    }

    /// The id in their names.
    pub fn store_id(&self) -> u64 {
        u64::from_str_radix(&self.0[0].0["kvrack-".len()..][..16], 16).unwrap()
    }

    /// They may be refused. If not, all that is listed can be read and removed, and a new record
    /// comes back as it was stored.
    pub fn exercise(&self, factory: &dyn Factory) {
        let folder = tempfile::tempdir().unwrap();
        self.0.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        block_on(async {
            let Ok(backend) = open(factory, folder.path()).await else { return };
            let listings = backend.scan(Cursor::default()).await.unwrap().listings;
            let new = record(9);
            backend.put(vec![new.clone()]).await.remove(0).unwrap();
            for old in listings.into_iter().filter(|it| it.key != new.key) {
                assert_eq!(read(&*backend, old.key, old.len).await.len(), old.len);
                backend.remove(vec![old.key]).await.remove(0).unwrap();
            }
            backend.flush().await.unwrap();
            backend.close().await.unwrap();

            let backend = open(factory, folder.path()).await.unwrap();
            assert!(
                read(&*backend, new.key, new.payload.len()).await == new.payload.bytes().unwrap()
            );
            backend.close().await.unwrap();
        });
    }
}

async fn open(factory: &dyn Factory, folder: &Path) -> Result<Arc<dyn Backend>> {
    factory.open(&Settings::new("fuzz", Some(512 << 10), json!({"path": folder}))).await
}

fn record(number: u8) -> Record {
    let payload = vec![number; usize::from(number) * 1500].into();
    Record { key: Key::new([number; 32]), header: Header::new(&[number; 20]).unwrap(), payload }
}

async fn read(backend: &dyn Backend, key: Key, len: usize) -> Vec<u8> {
    let reads = vec![Read { key, into: BufferMut::zeroed(len) }];
    let found = backend.get(reads).await.remove(0).unwrap().unwrap();
    found.buffer.bytes().unwrap()[..found.len].to_vec()
}
