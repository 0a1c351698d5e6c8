//! Fixed addresses, mapped page by page.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use kvrack_backend::{Error, ErrorKind, Location, Result, show_size};

use super::{
    budget::{Need, PageBudget, Pages},
    lease::MappingLease,
    mapper::Mapper,
    sync::Mutex,
};

/// Reserved addresses. Each page that is mapped there is taken from a budget.
///
/// Ranges are in bytes from its start. A clone is another handle to it, and the last handle or
/// lease to drop gives everything back.
#[derive(Clone)]
pub struct Region(Arc<Shared>);

struct Shared {
    mapper: Arc<dyn Mapper>,
    budget: PageBudget,
    address: usize,
    size: usize,
    mapped: Mutex<Mapped>,
}

/// By page number. A page is here exactly as long as the mapper has it, so the budget is never
/// wrong, whichever call fails.
type Mapped = BTreeMap<usize, Page>;

struct Page {
    _charge: Pages,
    leases: usize,
}

impl Region {
    /// Reserves `size` bytes, rounded up to whole pages, and maps none.
    pub fn new(mapper: Arc<dyn Mapper>, budget: &PageBudget, size: usize) -> Result<Self> {
        let (page, granularity) = (budget.page_size(), mapper.granularity());
        if !page.is_multiple_of(granularity) {
            return Err(Error::input(format!(
                "the device cannot map pages of {page} bytes; use a multiple of {granularity}"
            )));
        }
        let size = (size.checked_next_multiple_of(page).filter(|size| *size > 0))
            .ok_or_else(|| Error::input(format!("a region cannot have {size} bytes")))?;
        let address = mapper.reserve(size).map_err(|error| {
            error.context(format!("cannot reserve {} of addresses", show_size(size as u64)))
        })?;
        let (budget, mapped) = (budget.clone(), Mutex::default());
        Ok(Self(Arc::new(Shared { mapper, budget, address, size, mapped })))
    }

    /// Where it starts, which never changes.
    pub fn address(&self) -> usize {
        self.0.address
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Where its addresses are valid.
    pub fn location(&self) -> Location {
        self.0.mapper.location()
    }

    /// The budget that its pages come from.
    pub fn budget(&self) -> &PageBudget {
        &self.0.budget
    }

    /// How many of its pages are mapped.
    pub fn mapped_pages(&self) -> usize {
        self.0.mapped.lock().len()
    }

    /// Maps every page that `range` touches, or none. Those that are mapped keep their bytes.
    pub fn map(&self, range: Range<usize>) -> Result<()> {
        let pages = self.pages_of(&range)?;
        self.0.budget.reclaiming(|| self.map_pages(std::slice::from_ref(&pages), Need::Now))
    }

    /// Unmaps whole pages, or none if one is leased. A page that the mapper fails on stays mapped
    /// and counted, and the others go.
    pub fn unmap(&self, range: Range<usize>) -> Result<()> {
        let (pages, size) = (self.pages_of(&range)?, self.0.budget.page_size());
        if !range.start.is_multiple_of(size) || !range.end.is_multiple_of(size) {
            return Err(Error::input(format!(
                "bytes {range:?} are not whole pages; unmap multiples of {size}"
            )));
        }
        self.unmap_pages(&[pages])
    }

    /// Keeps the pages that `range` touches mapped. They must be so now.
    pub fn lease(&self, range: Range<usize>) -> Result<MappingLease> {
        let pages = self.pages_of(&range)?;
        let mut mapped = self.0.mapped.lock();
        if mapped.range(pages.clone()).count() < pages.len() {
            return Err(Error::input(format!(
                "bytes {range:?} are not all mapped; map them first"
            )));
        }
        mapped.range_mut(pages.clone()).for_each(|(_, page)| page.leases += 1);
        let region = self.0.clone();
        Ok(MappingLease::new(move || {
            region.mapped.lock().range_mut(pages).for_each(|(_, page)| page.leases -= 1);
        }))
    }

    /// Maps runs of page numbers that do not overlap, and reclaims nothing for them.
    pub(super) fn map_pages(&self, runs: &[Range<usize>], need: Need) -> Result<()> {
        let (region, size) = (&self.0, self.0.budget.page_size());
        let mut mapped = region.mapped.lock();
        let lacking = runs.iter().map(|run| run.len() - mapped.range(run.clone()).count());
        let mut charge = region.budget.take_for(lacking.sum(), need)?;
        region.check_room((charge.count() * size) as u64)?;
        let pages = runs.iter().cloned().flatten();
        let pages: Vec<_> = pages.filter(|page| !mapped.contains_key(page)).collect();
        for (done, &page) in pages.iter().enumerate() {
            if let Err(error) = region.mapper.map(region.address + page * size, size) {
                if let Err(error) = region.unmap(&mut mapped, &pages[..done]) {
                    tracing::warn!("a page stays mapped after a failed mapping: {error}");
                }
                return Err(error.context("cannot map a page"));
            }
            mapped.insert(page, Page { _charge: charge.split(1), leases: 0 });
        }
        Ok(())
    }

    pub(super) fn unmap_pages(&self, runs: &[Range<usize>]) -> Result<()> {
        let mut mapped = self.0.mapped.lock();
        let found = || runs.iter().flat_map(|run| mapped.range(run.clone()));
        if let Some((page, _)) = found().find(|(_, page)| page.leases > 0) {
            let message = format!("page {page} is leased; drop the lease before unmapping it");
            return Err(Error::input(message).with_retryable(true));
        }
        let pages: Vec<_> = found().map(|(page, _)| *page).collect();
        self.0.unmap(&mut mapped, &pages)
    }

    fn pages_of(&self, range: &Range<usize>) -> Result<Range<usize>> {
        let (size, page) = (self.0.size, self.0.budget.page_size());
        if range.start > range.end || range.end > size {
            return Err(Error::input(format!("bytes {range:?} are outside a region of {size}")));
        }
        Ok(if range.is_empty() { 0..0 } else { range.start / page..range.end.div_ceil(page) })
    }
}

impl Shared {
    /// A host does not refuse a page that it lacks: it kills a process.
    fn check_room(&self, size: u64) -> Result<()> {
        let available = if size == 0 { 0 } else { self.mapper.available()? };
        if size <= available {
            return Ok(());
        }
        let (size, available) = (show_size(size), show_size(available));
        let message = format!("this needs {size}, and the device has {available} free");
        Err(Error::new(ErrorKind::Full, message))
    }

    /// Goes on past a failure, so that as little as possible stays.
    fn unmap(&self, mapped: &mut Mapped, pages: &[usize]) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        let (size, mut outcome) = (self.budget.page_size(), Ok(()));
        let addresses: Vec<_> = pages.iter().map(|page| self.address + page * size).collect();
        for (page, unmapped) in pages.iter().zip(self.mapper.unmap_each(&addresses, size)?) {
            match unmapped {
                Ok(()) => drop(mapped.remove(page)),
                Err(error) => outcome = outcome.and(Err(error.context("cannot unmap a page"))),
            }
        }
        outcome
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut mapped = self.mapped.lock();
        let pages: Vec<_> = mapped.keys().copied().collect();
        let unmapped = self.unmap(&mut mapped, &pages);
        if let Err(error) = self.mapper.release(self.address, self.size).and(unmapped) {
            tracing::warn!("a region may not have been given back in full: {error}");
        }
    }
}
