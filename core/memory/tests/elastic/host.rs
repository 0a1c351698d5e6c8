//! The suite on the host's RAM, and what only the host's mapper does.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use kvrack_backend::ErrorKind;
use kvrack_memory::elastic::{
    FaultyMapper, HostMapper, KvOptions, Mapper, PageAllocator, PageBudget, Region,
};

use crate::rig::{Device, fails};

pub(crate) struct Host;

impl Device for Host {
    fn open() -> Self {
        Self
    }

    fn mapper(&self) -> Arc<dyn Mapper> {
        Arc::new(HostMapper::new())
    }

    fn write(&self, address: usize, bytes: &[u8]) {
        // SAFETY: the tests write only to mapped bytes that no other thread uses.
        unsafe { ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) }
    }

    fn read(&self, address: usize, bytes: &mut [u8]) {
        // SAFETY: the tests read only reserved bytes that no other thread writes.
        unsafe { ptr::copy(address as *const u8, bytes.as_mut_ptr(), bytes.len()) }
    }

    fn resident(&self, address: usize, len: usize) -> usize {
        let small = HostMapper::new().granularity();
        let mut pages = vec![0_u8; len.div_ceil(small)];
        // SAFETY: it writes one byte for each page of the range.
        assert_eq!(unsafe { libc::mincore(address as *mut _, len, pages.as_mut_ptr()) }, 0);
        pages.iter().filter(|page| *page & 1 == 1).count() * small
    }
}

suite!(Host);

#[test]
fn pages_of_the_default_size_leave_ram_and_then_read_as_zeros() {
    let (region, page) = (Region::new(Host.mapper(), &PageBudget::new(2), 1 << 40), 2 << 20);
    let (region, mut byte) = (region.unwrap(), [1]);
    region.map(0..2 * page).unwrap();
    Host.write(region.address(), &byte);
    assert_eq!(Host.resident(region.address(), 4 * page), 2 * page);
    region.unmap(0..page).unwrap();
    assert_eq!(Host.resident(region.address(), 4 * page), page);
    Host.read(region.address(), &mut byte);
    assert_eq!(byte, [0]);
}

#[test]
fn more_than_the_host_has_is_refused_before_a_page_is_mapped() {
    let (mapper, budget) =
        (Arc::new(FaultyMapper::new(Host.mapper())), PageBudget::new(usize::MAX));
    let region = Region::new(mapper.clone(), &budget, 1 << 45).unwrap();
    let mut options = KvOptions::new(1 << 12, 1 << 12, 2 << 20);
    (options.min_pages, options.map_ahead) = (0, 0);
    let kv = PageAllocator::new(mapper.clone(), &budget, &options).unwrap();
    // Each call asks what is available twice, around a trim. Anything more would be a mapping.
    mapper.fail(2..u64::MAX);
    fails(region.map(0..region.size()), ErrorKind::Full, "the device has");
    mapper.fail(2..u64::MAX);
    fails(kv.allocate(1 << 12), ErrorKind::Full, "the device has");
    assert_eq!((budget.usage().used, mapper.faults()), (0, 0));
    mapper.fail(0..0);
}

#[test]
fn the_mapper_touches_no_address_but_its_own() {
    let (mapper, other, len) = (HostMapper::new(), HostMapper::new(), 1 << 20);
    let (own, foreign) = (mapper.reserve(len).unwrap(), other.reserve(len).unwrap());
    for (address, len) in [(foreign, len), (own, 2 * len), (own + len, len), (own, usize::MAX)] {
        fails(mapper.map(address, len), ErrorKind::Input, "has not reserved");
        fails(mapper.unmap(address, len), ErrorKind::Input, "has not reserved");
        fails(mapper.release(address, len), ErrorKind::Input, "has not reserved");
    }
    mapper.release(own, len).unwrap();
    fails(mapper.map(own, len), ErrorKind::Input, "has not reserved");
}
