//! Notices that the bucket is gone, and that it is back.
//!
//! The answer to a HEAD has no body, so a missing bucket looks like a missing key. After a lookup
//! that finds nothing, a request in the background asks for the bucket itself. No lookup waits for
//! it, and later ones use its answer.

use std::{sync::Arc, time::Duration};

use kvrack_backend::Cursor;
use kvrack_lock::Mutex;
use tokio::time::Instant;

use crate::bucket::Bucket;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Presence(Mutex<State>);

struct State {
    is_missing: bool,
    /// When the bucket was last seen, or the last check began.
    checked: Instant,
}

impl Presence {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { is_missing: false, checked: Instant::now() })))
    }

    /// An object was found or stored, so the bucket is there.
    pub(crate) fn confirm(&self) {
        *self.0.lock() = State { is_missing: false, checked: Instant::now() };
    }

    /// What the last check found. Starts the next one if it is due.
    pub(crate) fn is_missing(self: &Arc<Self>, bucket: &Arc<Bucket>, deadline: Instant) -> bool {
        let mut state = self.0.lock();
        if state.checked.elapsed() >= CHECK_INTERVAL {
            state.checked = Instant::now();
            let (presence, bucket) = (self.clone(), bucket.clone());
            tokio::spawn(async move {
                let is_missing = check(&bucket, deadline).await;
                presence.0.lock().is_missing = is_missing;
            });
        }
        state.is_missing
    }
}

/// Any failure but `NoSuchBucket` counts as present: the lookups report those themselves.
async fn check(bucket: &Bucket, deadline: Instant) -> bool {
    let head = bucket.lookups.send(deadline, |s3| s3.head_bucket().bucket(&bucket.name).send());
    // A listing costs more, but it gives the reason, and a gateway may not know `HeadBucket`.
    head.await.is_err_and(|failure| failure.status() == Some(404))
        && bucket
            .list(&Cursor::default(), 1, deadline)
            .await
            .is_err_and(|it| it.is_missing_bucket())
}
