//! Zeroes what buffers have left in a pool that stays in use.
//!
//! Memory is written, and never punched out: a GPU or io_uring that has pinned a page would go on
//! using the old one. No lock is held meanwhile.
#![allow(unsafe_code)]

use std::{sync::Arc, thread, time::Duration};

use kvrack_backend::Buffer;
use tokio::{sync::OwnedMutexGuard, task::JoinSet};

use crate::{Pool, block::address, pool::Shared, residue::THREADS};

/// How long a thread waits for more buffers before it ends. A clear releases them one by one, under
/// the manager's lock, and should not have to wake a thread for each.
const LINGER: Duration = Duration::from_millis(1);

impl Pool {
    /// Zeroes every free byte that a buffer has held, and waits for the buffers from
    /// [`wipe_on_release`](Self::wipe_on_release) that have dropped.
    ///
    /// Buffers that are held keep their bytes. One that is reserved meanwhile, out of memory that
    /// is yet to be zeroed, is zeroed on release, since its owner may never fill it.
    pub async fn wipe(&self) {
        let pass = Arc::new(Pass::begin(&self.0).await);
        let segments = self.0.state.lock().space.dirty_segments();
        let mut threads = JoinSet::new();
        for segment in segments {
            if threads.len() == THREADS {
                threads.join_next().await;
            }
            let pass = pass.clone();
            threads.spawn_blocking_on(move || pass.pool.zero_free(segment), &self.0.runtime);
        }
        while threads.join_next().await.is_some() {}
        drop(pass);

        // A segment that has just retired is about to lose its pages, and that must not come later.
        let retired = self.0.state.lock().space.just_retired();
        if !retired.is_empty() {
            let pool = self.0.clone();
            let _ = self.0.runtime.spawn_blocking(move || pool.discard(retired)).await;
        }
        let arrived = self.0.state.lock().space.quarantine.arrived();
        self.wait_while(|state| state.space.quarantine.zeroed() < arrived).await;
    }

    /// Has `buffer` zeroed when its last handle drops, before its memory is given out again. That
    /// happens on another thread. A buffer that is not from this pool is left alone.
    pub fn wipe_on_release(&self, buffer: &Buffer) {
        if let Some(at) = buffer.placement().filter(|at| at.epoch == self.epoch()) {
            self.0.state.lock().space.wipe_on_release(address(at.segment, at.offset));
        }
    }
}

/// One wipe's turn. Its threads share it, so that a wipe which is dropped keeps the next one out
/// until they have ended: a granule counts as clean as soon as its zeroing begins.
struct Pass {
    pool: Arc<Shared>,
    _turn: OwnedMutexGuard<()>,
}

impl Pass {
    async fn begin(pool: &Arc<Shared>) -> Self {
        let _turn = pool.wiping.clone().lock_owned().await;
        pool.state.lock().space.is_being_wiped = true;
        Self { pool: pool.clone(), _turn }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.pool.state.lock().space.is_being_wiped = false;
    }
}

impl Shared {
    /// Zeroes the free parts of a segment's dirty granules, one granule at a time. Blocks.
    fn zero_free(&self, segment: u64) {
        let mut from = address(segment, 0);
        loop {
            let Some((segment, granule, free)) = self.state.lock().space.begin_zeroing(from) else {
                return;
            };
            for range in &free {
                // SAFETY: it is free, and no buffer is given out in the granule until `end_zeroing`.
                unsafe { segment.zero(range) };
            }
            // From here on it may retire, which this handle would hide from its users.
            drop(segment);
            self.state.lock().space.end_zeroing(&granule);
            self.changed.notify_waiters();
            from = granule.end;
        }
    }

    /// Zeroes and frees the buffers in quarantine, until no more come. Blocks.
    pub(crate) fn zero_quarantine(&self) {
        loop {
            let Some((batch, segments)) = self.state.lock().space.take_quarantined() else {
                thread::sleep(LINGER);
                if self.state.lock().space.quarantine.leave() {
                    return;
                }
                continue;
            };
            for (range, segment) in batch.ranges.iter().zip(segments) {
                // SAFETY: its buffer has dropped, and it is not free until `free_quarantined`.
                segment.inspect(|segment| unsafe { segment.zero(range) });
            }
            self.state.lock().space.free_quarantined(batch);
            self.changed.notify_waiters();
        }
    }
}
