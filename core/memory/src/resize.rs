//! Changes a pool's capacity while it is in use.
//!
//! A smaller capacity makes whole segments *leave*: they give out nothing more, and no longer count
//! against the capacity, so that a shorter one can take their buffers. Each retires once it is empty.

use std::sync::Arc;

use kvrack_backend::{Buffer, Error, ErrorKind, Result, show_size};

use crate::Pool;

impl Pool {
    /// Takes a new capacity. If it fails, the old one holds. It blocks while it preallocates.
    ///
    /// After a shrink or a failure, move or drop every buffer that [`is_leaving`](Self::is_leaving),
    /// and call [`sweep`](Self::sweep) until that is done.
    pub fn resize(&self, capacity: u64) -> Result<()> {
        let before = self.usage();
        let capacity = capacity - capacity % self.0.paging.granule();
        if capacity > before.capacity {
            self.0.paging.check_free(capacity.saturating_sub(before.mapped))?;
        }
        self.set_capacity(capacity);
        if capacity > before.capacity
            && let Err(error) = self.0.preallocate()
        {
            self.set_capacity(before.capacity);
            self.sweep();
            let more = show_size(capacity - before.capacity);
            let message = format!("pool.preallocate: cannot get {more} more of memory: {error}");
            return Err(Error::new(ErrorKind::Full, message));
        }
        Ok(())
    }

    /// Whether `buffer` keeps a segment from retiring.
    pub fn is_leaving(&self, buffer: &Buffer) -> bool {
        buffer.placement().is_some_and(|at| self.0.state.lock().space.is_leaving(at.segment))
    }

    /// Retires the leaving segments that are empty, and says whether none is left. It blocks while
    /// their pages are freed. [`Usage::retiring`](crate::Usage::retiring) counts each until its last
    /// handle has dropped.
    pub fn sweep(&self) -> bool {
        let (vacated, is_done) = {
            let mut state = self.0.state.lock();
            let vacated = state.space.take_vacated();
            state.retired.retain(|(mapping, _)| mapping.strong_count() > 0);
            let mappings = vacated.iter().map(|segment| &segment.mapping);
            state.retired.extend(mappings.map(|it| (Arc::downgrade(it), it.len() as u64)));
            (vacated, state.space.is_within_capacity())
        };
        self.0.discard(vacated);
        if is_done && let Err(error) = self.0.preallocate() {
            tracing::warn!("pool: the rest of it is mapped only when it is needed: {error}");
        }
        is_done
    }

    fn set_capacity(&self, capacity: u64) {
        self.0.state.lock().space.set_capacity(capacity);
        self.0.changed.notify_waiters();
        self.0.retirements.send_replace(());
    }
}
