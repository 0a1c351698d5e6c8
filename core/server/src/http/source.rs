//! What HTTP may know of the server: how far it is in its life, and its report.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result, async_trait};
use kvrack_manager::TierState;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until},
};

use super::{
    history::{self, History},
    labels::Labels,
};
use crate::Report;

/// A report takes the manager's lock for a moment. With this between two of them, no number of
/// requests can keep it from the engines.
const PAUSE: Duration = Duration::from_millis(5);

/// The server, once it has opened its tiers.
#[async_trait]
pub(crate) trait Reporter: Send + Sync {
    async fn report(&self) -> Result<Report>;
}

pub(crate) struct Source {
    /// A reload replaces it.
    host: kvrack_lock::Mutex<Option<Arc<dyn Reporter>>>,
    is_stopping: AtomicBool,
    next_report: Mutex<Instant>,
    pub(super) history: kvrack_lock::Mutex<History>,
    pub(super) labels: kvrack_lock::Mutex<Labels>,
}

impl Source {
    pub(super) fn new() -> Self {
        let next_report = Instant::now().into();
        let (history, labels) = Default::default();
        Self { host: None.into(), is_stopping: false.into(), next_report, history, labels }
    }

    pub(crate) fn started(&self, host: Arc<dyn Reporter>) {
        *self.host.lock() = Some(host);
    }

    pub(crate) fn stopping(&self) {
        self.is_stopping.store(true, SeqCst);
    }

    pub(super) async fn report(&self) -> Result<Report> {
        let host = self.host.lock().clone().ok_or_else(|| not_ready("the server is starting"))?;
        let mut next = self.next_report.lock().await;
        sleep_until(*next).await;
        let report = host.report().await;
        *next = Instant::now() + PAUSE;
        report
    }

    pub(super) async fn keep_history(self: Arc<Self>) {
        loop {
            sleep(history::INTERVAL).await;
            if let Ok(report) = self.report().await {
                self.history.lock().add(&report.status);
            }
        }
    }

    /// A bypassed tier does not count: the cache serves without it, and a restart would not help.
    pub(super) async fn readiness(&self) -> Result<()> {
        if self.is_stopping.load(SeqCst) {
            return Err(not_ready("the server is stopping"));
        }
        let tiers = self.report().await?.status.tiers;
        match tiers.iter().find(|tier| tier.state == TierState::Recovering) {
            Some(tier) => Err(not_ready(format!("tier {:?} is recovering", tier.name))),
            None => Ok(()),
        }
    }
}

fn not_ready(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Closed, why.into())
}
