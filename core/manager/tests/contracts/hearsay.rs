//! What a backend says of its cursors and its drops is not taken on trust.

use std::{mem, sync::Arc};

use kvrack_backend::*;
use kvrack_lock::Mutex;
use kvrack_manager::{Manager, Scope};
use kvrack_mock::Mock;
use serde_json::json;

use crate::rig::*;

/// The mock, with the drops that a test tells it to tell, or with a scan that never ends.
#[derive(Clone)]
struct Teller {
    mock: Mock,
    inner: Arc<dyn Backend>,
    news: Arc<Mutex<Vec<Key>>>,
    scans_in_circles: bool,
}

async fn open(rig: &Rig, mock: Mock, scans_in_circles: bool) -> (Manager, Teller) {
    let inner = mock.open(&Settings::new("teller", None, json!({}))).await.unwrap();
    let tier = match inner.info().storage {
        Storage::Shared => json!({"type": "teller"}),
        _ => json!({"type": "teller", "capacity": "1MiB"}),
    };
    let teller = Teller { mock, inner, news: Arc::default(), scans_in_circles };
    (rig.builder(&[tier]).backend(teller.clone()).open().await.unwrap(), teller)
}

#[async_trait]
impl Factory for Teller {
    fn name(&self) -> &str {
        "teller"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        self.mock.describe(settings)
    }

    async fn open(&self, _: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Backend for Teller {
    fn info(&self) -> Info {
        let mut info = self.inner.info();
        info.drops_records = true;
        info
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        self.inner.put(records).await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        self.inner.get(reads).await
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        self.inner.contains(keys).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.inner.remove(keys).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        // Four pages lead into a circle of five.
        let next = Cursor::at(if cursor.position() == 8 { 4 } else { cursor.position() + 1 });
        Ok(Page { listings: Vec::new(), next: self.scans_in_circles.then_some(next) })
    }

    fn dropped(&self, _: usize) -> Vec<Key> {
        mem::take(&mut self.news.lock())
    }
}

#[tokio::test(start_paused = true)]
async fn cursors_that_go_in_a_circle_bypass_a_tier_and_fail_a_clear() {
    let rig = Rig::new();
    let (manager, _) = open(&rig, Mock::new("mock"), true).await;
    assert!(tier(&manager, "teller").last_error.unwrap().contains("repeats a cursor"));

    let (manager, _) = open(&rig, Mock::new("mock").shared(), true).await;
    let error = manager.clear_shared(Scope::All).await.unwrap_err();
    assert!(error.to_string().contains("repeats a cursor"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn late_news_of_a_drop_spares_a_record_that_is_there_again() {
    let (rig, chain) = (Rig::new(), chain(1, 2));
    let (manager, teller) = open(&rig, Mock::new("mock"), false).await;
    put(&manager, &chain, PAGE).await;
    manager.flush().await.unwrap();
    teller.mock.delete(chain.keys()[1]);
    teller.news.lock().extend(chain.keys());
    pass(2).await;
    assert_eq!((tier(&manager, "teller").chunks, get(&manager, &chain, PAGE).await), (1, 1));
}
