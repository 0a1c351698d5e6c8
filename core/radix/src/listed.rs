//! Which namespaces have had their stored records entered in the forest.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use kvrack_backend::Key;
use tokio::sync::Mutex;

/// Fewer namespaces than this are not worth a sweep.
const LEAST_SWEEP: usize = 4096;

/// The records of a namespace that have been seen so far, or `None` once all have.
pub(crate) type Progress = Arc<Mutex<Option<HashSet<Key>>>>;

#[derive(Default)]
pub(crate) struct Listed {
    by_root: HashMap<Key, Progress>,
    /// How many namespaces the last sweep left.
    swept: usize,
}

impl Listed {
    /// Each time that their number has doubled, it forgets the idle namespaces with no pages.
    pub(crate) fn progress(&mut self, root: Key, has_pages: impl Fn(&Key) -> bool) -> Progress {
        if self.by_root.len() > LEAST_SWEEP.max(2 * self.swept) {
            self.by_root.retain(|root, it| Arc::strong_count(it) > 1 || has_pages(root));
            self.swept = self.by_root.len();
        }
        self.by_root.entry(root).or_insert_with(|| Arc::new(Some(HashSet::new()).into())).clone()
    }
}
