//! Erases the pages that were still lent at a wipe, once they have been returned.
//!
//! Returning a loan does no I/O and tells no one, and an idle store gets no call that would sweep.
//! So a thread looks, for as long as there is such a page.

use std::{io, sync::Weak, thread, time::Duration};

use tokio::sync::RwLock;

use crate::store::BlobStore;

const INTERVAL: Duration = Duration::from_millis(100);

/// The thread also ends when the store closes. The next open then erases what is left.
pub(crate) fn start(store: Weak<RwLock<Option<BlobStore>>>) -> io::Result<()> {
    let has_more = move || Some(store.upgrade()?.blocking_read().as_ref()?.erase_returned());
    let watch = move || {
        loop {
            thread::sleep(INTERVAL);
            if has_more() != Some(true) {
                return;
            }
        }
    };
    thread::Builder::new().name("kvrack-wipe".to_owned()).spawn(watch).map(drop)
}
