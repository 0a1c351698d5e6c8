//! Keeps a bounded number of models loaded.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use crate::{interrupt::Interrupt, model::Model};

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
        interrupt: Interrupt,
        load: impl FnOnce() -> Result<Model>,
        work: impl FnOnce(&Model) -> T,
    ) -> Result<T> {
        let _wake = WakeOnDrop(self);
        let slot = interrupt.wait(|time| self.claim(name, time))?;
        let model = match &mut *interrupt.wait(|time| slot.try_lock_for(time))? {
            Some(model) => model.clone(),
            empty => empty.insert(Arc::new(load()?)).clone(),
        };
        Ok(work(&model))
    }

    /// Gives nothing after waiting for a slot to be released, or for `time`.
    fn claim(&self, name: &str, time: Duration) -> Option<Slot> {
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
                None => {
                    self.released.wait_for(&mut slots, time);
                    return None;
                }
            }
        };
        slots.push((name.into(), slot.clone()));
        Some(slot)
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
