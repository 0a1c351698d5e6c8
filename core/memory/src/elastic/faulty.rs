//! A mapper that fails on request, for tests.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use kvrack_backend::{Error, ErrorKind, Location, Result};

use super::{mapper::Mapper, sync::Mutex};

/// Passes calls on to another mapper, but for those that it is told to fail. It counts what is
/// mapped, and refuses to map a page twice or to unmap one that is not mapped.
pub struct FaultyMapper {
    inner: Arc<dyn Mapper>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: u64,
    failing: Range<u64>,
    faults: u64,
    mapped: BTreeSet<usize>,
}

impl FaultyMapper {
    /// One that fails nothing yet.
    pub fn new(inner: Arc<dyn Mapper>) -> Self {
        Self { inner, state: Mutex::default() }
    }

    /// Fails these calls, where 0 is the next one that can fail. It replaces any earlier order, so
    /// `0..0` heals the mapper.
    pub fn fail(&self, calls: Range<u64>) {
        let mut state = self.state.lock();
        (state.calls, state.failing) = (0, calls);
    }

    /// How many calls it has failed so far.
    pub fn faults(&self) -> u64 {
        self.state.lock().faults
    }

    /// How many pages are mapped through it.
    pub fn mapped(&self) -> usize {
        self.state.lock().mapped.len()
    }

    fn call<T>(&self, work: impl FnOnce(&mut BTreeSet<usize>) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        let fails = state.failing.contains(&state.calls);
        state.calls += 1;
        if fails {
            state.faults += 1;
            return Err(Error::new(ErrorKind::Io, "an injected fault"));
        }
        work(&mut state.mapped)
    }
}

impl Mapper for FaultyMapper {
    fn location(&self) -> Location {
        self.inner.location()
    }

    fn granularity(&self) -> usize {
        self.inner.granularity()
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        self.call(|_| self.inner.reserve(len))
    }

    fn release(&self, address: usize, len: usize) -> Result<()> {
        self.call(|mapped| {
            self.inner.release(address, len)?;
            mapped.retain(|page| !(address..address + len).contains(page));
            Ok(())
        })
    }

    fn available(&self) -> Result<u64> {
        self.call(|_| self.inner.available())
    }

    fn map(&self, address: usize, len: usize) -> Result<()> {
        self.call(|mapped| {
            if mapped.contains(&address) {
                return Err(Error::input(format!("{address:#x} is mapped already")));
            }
            self.inner.map(address, len)?;
            mapped.insert(address);
            Ok(())
        })
    }

    fn unmap(&self, address: usize, len: usize) -> Result<()> {
        self.call(|mapped| {
            if !mapped.contains(&address) {
                return Err(Error::input(format!("{address:#x} is not mapped")));
            }
            self.inner.unmap(address, len)?;
            mapped.remove(&address);
            Ok(())
        })
    }
}
