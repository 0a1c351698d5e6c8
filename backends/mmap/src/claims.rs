//! Loans that outlast their store. They keep its folder locked, so no other process can change
//! their pages. The next owner in this process shares the lock, and is told which pages to keep.

use std::{
    path::Path,
    process,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use kvrack_lock::Mutex;
use kvrack_store::LockedFolder;
use rustix::fs::{Stat, fstat, stat};

/// No claim may be dropped under this lock.
static HELD: Mutex<Vec<Held>> = Mutex::new(Vec::new());

/// Shared by all the `Page`s of one place in a blob: the open store's, and those of closed stores
/// that are still lent.
#[derive(Default)]
pub(crate) struct Claim {
    holds_folder: AtomicBool,
}

/// A page that was lent when its store closed.
#[derive(Clone)]
pub(crate) struct Lent {
    pub(crate) blob: u16,
    pub(crate) start: u64,
    /// The payload's.
    pub(crate) len: usize,
    pub(crate) claim: Weak<Claim>,
}

struct Held {
    /// A forked child is another process.
    process: u32,
    /// An open store has a second handle.
    folder: Arc<LockedFolder>,
    lent: Vec<Lent>,
}

/// Keeps `folder` locked for as long as one of these claims lives. The caller has a handle to each.
pub(crate) fn hold(folder: &Arc<LockedFolder>, lent: Vec<Lent>) {
    for claim in lent.iter().filter_map(|it| it.claim.upgrade()) {
        claim.holds_folder.store(true, SeqCst);
    }
    let mut held = HELD.lock();
    held.retain(|it| !Arc::ptr_eq(&it.folder, folder));
    if !lent.is_empty() {
        held.push(Held { process: process::id(), folder: folder.clone(), lent });
    }
}

/// The lock on `path`, if only loans of this process have it, and their pages.
pub(crate) fn inherit(path: &Path) -> Option<(Arc<LockedFolder>, Vec<Lent>)> {
    let wanted = stat(path).ok()?;
    let is_wanted = |it: Stat| (it.st_dev, it.st_ino) == (wanted.st_dev, wanted.st_ino);
    let held = HELD.lock();
    let found = held.iter().find(|Held { process, folder, .. }| {
        *process == process::id()
            && Arc::strong_count(folder) == 1
            && fstat(folder).is_ok_and(is_wanted)
            // It is listed by the path that it was locked by.
            && stat(folder.path()).is_ok_and(is_wanted)
    })?;
    Some((found.folder.clone(), found.lent.clone()))
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !*self.holds_folder.get_mut() {
            return;
        }
        HELD.lock().retain_mut(|held| {
            // Only from the end, so that returning them all takes linear time.
            while held.lent.pop_if(|it| it.claim.strong_count() == 0).is_some() {}
            // Unlocking in a forked child would unlock for its parent too.
            !held.lent.is_empty() || held.process != process::id()
        });
    }
}
