//! Keeps a bounded number of models loaded.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use crate::model::Model;

/// Locked while its model loads, so that one load serves all who wait for it.
type Slot = Arc<Mutex<Option<Arc<Model>>>>;

pub(crate) struct Pool {
    limit: usize,
    /// The least recently used comes first. A slot is idle while only this list holds it.
    slots: Mutex<Vec<(String, Slot)>>,
    released: Condvar,
}

impl Pool {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, slots: Mutex::default(), released: Condvar::new() }
    }

    /// Runs `work` on a model. While the pool is full of others that are in use, it waits.
    pub(crate) fn with<T>(
        &self,
        name: &str,
        load: impl FnOnce() -> Result<Model>,
        work: impl FnOnce(&Model) -> T,
    ) -> Result<T> {
        let _wake = WakeOnDrop(self);
        let slot = self.claim(name);
        let model = match &mut *slot.lock() {
            Some(model) => model.clone(),
            empty => empty.insert(Arc::new(load()?)).clone(),
        };
        Ok(work(&model))
    }

    fn claim(&self, name: &str) -> Slot {
        let mut slots = self.slots.lock();
        let slot = loop {
            if let Some(found) = slots.iter().position(|it| it.0 == name) {
                break slots.remove(found).1;
            }
            if slots.len() < self.limit {
                break Slot::default();
            }
            match slots.iter().position(|it| Arc::strong_count(&it.1) == 1) {
                Some(idle) => drop(slots.remove(idle)),
                None => self.released.wait(&mut slots),
            }
        };
        slots.push((name.into(), slot.clone()));
        slot
    }
}

/// Wakes those who wait for a slot, after a panic too.
struct WakeOnDrop<'a>(&'a Pool);

impl Drop for WakeOnDrop<'_> {
    fn drop(&mut self) {
        // With the lock, nobody is between looking for an idle slot and waiting.
        let _slots = self.0.slots.lock();
        self.0.released.notify_all();
    }
}
