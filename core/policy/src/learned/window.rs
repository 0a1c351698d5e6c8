//! The latest items of a stream, in pages, so that no push copies more than one page.

use std::collections::VecDeque;

const PAGE: usize = 1024;

pub(super) struct Window<T> {
    pages: VecDeque<Vec<T>>,
    /// How many items of the first page have been dropped.
    dropped: usize,
    len: usize,
}

impl<T> Default for Window<T> {
    fn default() -> Self {
        Self { pages: VecDeque::new(), dropped: 0, len: 0 }
    }
}

impl<T> Window<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The oldest is at 0.
    pub(super) fn get(&self, at: usize) -> Option<&T> {
        self.pages.get((at + self.dropped) / PAGE)?.get((at + self.dropped) % PAGE)
    }

    pub(super) fn get_mut(&mut self, at: usize) -> Option<&mut T> {
        self.pages.get_mut((at + self.dropped) / PAGE)?.get_mut((at + self.dropped) % PAGE)
    }

    /// Adds an item, and drops the oldest if there are more than `most` then.
    pub(super) fn push(&mut self, item: T, most: usize) {
        if self.pages.back().is_none_or(|page| page.len() == PAGE) {
            self.pages.push_back(Vec::with_capacity(PAGE));
        }
        if let Some(page) = self.pages.back_mut() {
            page.push(item);
        }
        match self.len < most {
            true => self.len += 1,
            false => self.dropped += 1,
        }
        if self.dropped == PAGE {
            self.pages.pop_front();
            self.dropped = 0;
        }
    }
}
