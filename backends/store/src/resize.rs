//! A new capacity for an open store.
//!
//! No payload moves. The files record no capacity, and free blocks are given back wherever they
//! lie, by the same steps as after a reopen with a smaller one. So a crash finds nothing half done.

use std::{collections::BTreeMap, io, os::unix::fs::MetadataExt, sync::Arc};

use kvrack_backend::{Error, ErrorKind, Result, show_size};
use tokio::sync::{Mutex, Notify};

use crate::{config::room_in, space::Space, store::ExtentStore, task::blocking};

#[derive(Default)]
pub(crate) struct Resizer {
    turn: Mutex<()>,
    read_ended: Notify,
}

impl Resizer {
    /// Tells a shrink that the extents of removed records may have come free.
    pub(crate) fn read_ended(&self) {
        self.read_ended.notify_waiters();
    }

    pub(crate) async fn resize(&self, store: &Arc<ExtentStore>, capacity: u64) -> Result<()> {
        let room = room_in(capacity, store.folders.len())?;
        let _turn = self.turn.lock().await;
        let old = store.space.lock().room();
        if room > old {
            let store = store.clone();
            blocking(move || store.check_disks(room)).await?;
        }
        store.take_room(room)?;
        loop {
            // Made before the check, so that no read can end unheard.
            let read_ended = self.read_ended.notified();
            if store.space.lock().records_fit() {
                break;
            }
            read_ended.await;
        }
        give_back(store).await.inspect_err(|_| store.space.lock().restore_room(old))
    }
}

async fn give_back(store: &Arc<ExtentStore>) -> Result<()> {
    // The lock on the tables is not fair, so a loop on one thread would keep it from the puts.
    let step = |store: Arc<ExtentStore>| blocking(move || store.shrink_once(Space::lower_limit));
    while let Some(shrunk) = step(store.clone()).await {
        shrunk?;
    }
    if store.space.lock().is_slow_to_shrink() {
        let message = "the file system cannot punch holes, and records lie past that capacity; \
                       restart with it, and the files shrink as those records go";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(())
}

impl ExtentStore {
    /// Refuses a room that the file systems could not back as they are now. Blocks.
    fn check_disks(&self, room: u64) -> Result<()> {
        let mut by_device = BTreeMap::new();
        for (folder, files) in self.folders.iter().enumerate().filter(|it| self.is_in_use(it.0)) {
            files.folder.check_fits_memory(room)?;
            let ask = || io::Result::Ok((files.data.0.metadata()?.dev(), files.data.available()?));
            let (device, bytes) =
                ask().map_err(|error| self.failed(folder, "asking for the free space", error))?;
            by_device.insert(device, bytes);
        }
        let free = by_device.into_values().fold(0, u64::saturating_add);
        let needed = room.saturating_sub(self.space.lock().usage());
        if needed <= free {
            return Ok(());
        }
        let (needed, free) = (show_size(needed), show_size(free));
        let message = format!(
            "the capacity needs {needed} more on the disk, which has {free} free; free some \
             space, or choose a smaller capacity"
        );
        Err(Error::new(ErrorKind::Full, message))
    }

    /// From here on, new records are admitted against `room`.
    fn take_room(&self, room: u64) -> Result<()> {
        let mut space = self.space.lock();
        let over = space.staying().saturating_sub(room);
        if over > 0 {
            let over = show_size(over);
            let message = format!("the records are {over} over that capacity; remove some first");
            return Err(Error::new(ErrorKind::Full, message));
        }
        space.set_room(room);
        Ok(())
    }
}
