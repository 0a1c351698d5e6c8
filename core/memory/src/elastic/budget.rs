//! Counts the physical pages of a device.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use kvrack_backend::{Error, ErrorKind, Result, show_size};

use super::sync::Mutex;

/// The physical pages that all regions of a device share. A clone is another handle to it.
#[derive(Clone)]
pub struct PageBudget {
    page_size: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    limit: usize,
    used: usize,
    /// Callers that are reclaiming idle pages, which mapping ahead must not take back meanwhile.
    claimants: usize,
    hoarders: Vec<Weak<dyn Hoarder>>,
}

/// A holder of pages that it could do without.
pub(super) trait Hoarder: Send + Sync {
    fn give_back(&self);
}

/// Whether a caller needs its pages or is mapping ahead.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Now,
    Later,
}

/// A budget's size in pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetUsage {
    /// How many may be taken.
    pub limit: usize,
    /// How many are. It is above `limit` only after that was lowered.
    pub used: usize,
}

impl PageBudget {
    /// The size of a page in bytes, unless another is given.
    pub const DEFAULT_PAGE_SIZE: usize = 2 << 20;

    /// A budget of this many pages of 2 MiB.
    pub fn new(pages: usize) -> Self {
        let state = State { limit: pages, ..State::default() };
        Self { page_size: Self::DEFAULT_PAGE_SIZE, state: Arc::new(Mutex::new(state)) }
    }

    /// A budget of pages whose size is a power of two.
    pub fn with_page_size(pages: usize, page_size: usize) -> Result<Self> {
        if !page_size.is_power_of_two() {
            return Err(Error::input(format!(
                "a page size must be a power of two, not {page_size}"
            )));
        }
        Ok(Self { page_size, ..Self::new(pages) })
    }

    /// The size of a page in bytes.
    pub fn page_size(&self) -> usize {
        self.page_size
    }

    /// Takes `count` pages or none. If they are short it first trims the allocators on this budget,
    /// and blocks while those unmap.
    pub fn take(&self, count: usize) -> Result<Pages> {
        self.reclaiming(|| self.try_take(count))
    }

    /// Takes `count` pages or none, and never blocks.
    pub fn try_take(&self, count: usize) -> Result<Pages> {
        self.take_for(count, Need::Now)
    }

    /// Changes the limit. Pages that are taken stay so.
    pub fn set_limit(&self, pages: usize) {
        self.state.lock().limit = pages;
    }

    /// How large and how full it is.
    pub fn usage(&self) -> BudgetUsage {
        let state = self.state.lock();
        BudgetUsage { limit: state.limit, used: state.used }
    }

    pub(super) fn take_for(&self, count: usize, need: Need) -> Result<Pages> {
        let mut state = self.state.lock();
        let yields = need == Need::Later && state.claimants > 0;
        let left = if yields { 0 } else { state.limit.saturating_sub(state.used) };
        if count > left {
            let (size, limit) = (show_size(self.page_size as u64), state.limit);
            let message = format!(
                "the budget has {left} of {limit} pages of {size} left, and this needs {count}; \
                 free blocks, put a model to sleep or raise the limit"
            );
            return Err(Error::new(ErrorKind::Full, message));
        }
        state.used += count;
        Ok(Pages { budget: self.clone(), count })
    }

    pub(super) fn watch(&self, hoarder: Weak<dyn Hoarder>) {
        let hoarders = &mut self.state.lock().hoarders;
        hoarders.retain(|hoarder| hoarder.strong_count() > 0);
        hoarders.push(hoarder);
    }

    /// Runs `attempt`, and once more after reclaiming idle pages if it found no room. The caller
    /// must hold nothing that a hoarder waits for.
    pub(super) fn reclaiming<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Full => {}
            outcome => return outcome,
        }
        let hoarders = {
            let mut state = self.state.lock();
            state.claimants += 1;
            state.hoarders.clone()
        };
        hoarders.iter().filter_map(Weak::upgrade).for_each(|hoarder| hoarder.give_back());
        let outcome = attempt();
        self.state.lock().claimants -= 1;
        outcome
    }
}

impl fmt::Debug for PageBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in pages of {} bytes", self.usage(), self.page_size)
    }
}

/// Pages that are taken from a budget, and return to it when this drops.
#[derive(Debug)]
#[must_use = "the pages return when this drops"]
pub struct Pages {
    budget: PageBudget,
    count: usize,
}

impl Pages {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Moves `count` of them, or all if there are fewer, to a holder of their own.
    pub(super) fn split(&mut self, count: usize) -> Self {
        let count = count.min(self.count);
        self.count -= count;
        Self { budget: self.budget.clone(), count }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.count > 0 {
            self.budget.state.lock().used -= self.count;
        }
    }
}
