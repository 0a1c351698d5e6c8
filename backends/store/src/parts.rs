//! An open store with its engine, as a call holds them.

use std::sync::Arc;

use tokio::sync::OwnedRwLockReadGuard;

use crate::{IoEngine, resize::Resizer, store::ExtentStore, wipe::Wiper};

pub(crate) struct Parts {
    pub(crate) engine: Box<dyn IoEngine>,
    pub(crate) store: Arc<ExtentStore>,
    pub(crate) resizer: Resizer,
    pub(crate) wiper: Wiper,
}

/// The store does not close while a clone of this lives.
pub(crate) type Entered = Arc<OwnedRwLockReadGuard<Option<Parts>, Parts>>;

/// Wakes those who wait for extents, and looks after the folders that have had trouble.
pub(crate) fn io_ended(parts: &Entered) {
    parts.resizer.read_ended();
    parts.wiper.io_ended();
    for (folder, action) in parts.store.due_actions() {
        let parts = parts.clone();
        tokio::task::spawn_blocking(move || parts.store.act(folder, action));
    }
}
