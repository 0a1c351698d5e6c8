//! Regions, their budget and their leases.

use kvrack_backend::ErrorKind::{Full, Input};
use kvrack_memory::elastic::{PageBudget, Region};

use crate::rig::*;

fn region<D: Device>(rig: &Rig<D>, pages: usize) -> Region {
    Region::new(rig.mapper.clone(), &rig.budget, pages * rig.page).unwrap()
}

pub(crate) fn regions_share_a_budget_and_map_all_or_nothing<D: Device>() {
    let rig = Rig::<D>::new(4);
    let (first, second, page) = (region(&rig, 8), region(&rig, 8), rig.page);
    first.map(page - 1..page + 1).unwrap();
    rig.device.write(first.address(), &7_usize.to_le_bytes());
    first.map(0..3 * page).unwrap();
    assert_eq!((rig.used(), rig.word(first.address())), (3, 7));
    fails(second.map(0..2 * page), Full, "has 1 of 4 pages");
    assert_eq!(second.mapped_pages(), 0);

    rig.budget.set_limit(1);
    fails(second.map(0..1), Full, "has 0 of 1 pages");
    first.unmap(0..first.size()).unwrap();
    second.map(0..1).unwrap();
    assert_ne!(rig.word(second.address()), 7);
    drop(second);
    assert_eq!(rig.used(), 0);
}

pub(crate) fn a_lease_keeps_its_pages_even_past_the_region<D: Device>() {
    let rig = Rig::<D>::new(4);
    let (region, page) = (region(&rig, 4), rig.page);
    region.map(0..3 * page).unwrap();
    fails(region.lease(0..4 * page), Input, "not all mapped");
    let (first, second) = (region.lease(page..page + 1), region.lease(page..2 * page));
    drop(first.unwrap());
    fails(region.unmap(0..3 * page), Input, "page 1 is leased");
    assert_eq!(rig.used(), 3);
    region.unmap(0..page).unwrap();

    let address = region.address() + page;
    rig.device.write(address, &7_usize.to_le_bytes());
    drop(region);
    assert_eq!(rig.word(address), 7);
    drop(second.unwrap());
    assert_eq!(rig.used(), 0);
}

pub(crate) fn bad_sizes_and_ranges_are_errors<D: Device>() {
    let rig = Rig::<D>::new(4);
    let new = |budget, size| Region::new(rig.mapper.clone(), budget, size);
    let tiny = PageBudget::with_page_size(1, 512).unwrap();
    fails(PageBudget::with_page_size(1, 3 << 20), Input, "power of two");
    fails(new(&tiny, 512), Input, "use a multiple of");
    fails(new(&rig.budget, 0), Input, "cannot have 0 bytes");
    fails(new(&rig.budget, usize::MAX), Input, "cannot have");
    assert!(new(&rig.budget, 1 << 62).is_err());
    let region = region(&rig, 1);
    fails(region.map(0..rig.page + 1), Input, "outside");
    fails(region.lease(rig.page..0), Input, "outside");
    fails(region.unmap(1..rig.page), Input, "not whole pages");
    fails(rig.budget.take(usize::MAX), Full, "raise the limit");
    assert_eq!(rig.used(), 0);
}
