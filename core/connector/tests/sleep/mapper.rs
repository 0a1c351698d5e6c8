//! What is particular to `CudaMapper`.

use std::{sync::Arc, thread};

use kvrack_backend::ErrorKind;
use kvrack_memory::elastic::{CudaMapper, Mapper, PageBudget, Region};
use kvrack_stand_in_cuda::{Controls, DeviceMemory, Driver, driver};

const PAGE: usize = PageBudget::DEFAULT_PAGE_SIZE;

fn region(device: u32, pages: usize) -> Region {
    let mapper = Arc::new(CudaMapper::new(device).unwrap());
    Region::new(mapper, &PageBudget::new(pages), pages * PAGE).unwrap()
}

fn on_the_stand_in(test: impl FnOnce(&Driver, &Controls)) {
    let driver = driver();
    match driver.stand_in() {
        Some(controls) => test(&driver, controls),
        None => crate::left_out(),
    }
}

#[test]
fn a_new_page_is_zeros_and_its_neighbours_keep_their_bytes() {
    let driver = driver();
    let device = driver.devices() - 1;
    let region = region(device, 2);
    region.map(0..2 * PAGE).unwrap();
    let seam = DeviceMemory::borrowed(device, (region.address() + PAGE - 2) as u64, 4);
    assert_eq!(seam.read(), [0; 4]);
    seam.write(0, &[7; 4]);
    region.unmap(0..PAGE).unwrap();
    region.map(0..PAGE).unwrap();
    assert_eq!(seam.read(), [0, 0, 7, 7]);
}

#[test]
fn ranges_that_are_not_the_mappers_are_refused() {
    let _driver = driver();
    let (theirs, mapper) = (region(0, 2), CudaMapper::new(0).unwrap());
    theirs.map(0..PAGE).unwrap();
    let at = theirs.address();
    for call in [mapper.map(at + PAGE, PAGE), mapper.unmap(at, PAGE), mapper.release(at, 2 * PAGE)]
    {
        assert_eq!(call.unwrap_err().kind(), ErrorKind::Input);
    }
    assert_eq!(CudaMapper::new(99).err().unwrap().kind(), ErrorKind::Input);
}

#[test]
fn unmapping_waits_for_the_work_of_any_stream() {
    on_the_stand_in(|driver, controls| {
        let (region, stream) = (region(0, 1), driver.stream(0));
        region.map(0..PAGE).unwrap();
        let gate = stream.gate();
        stream.fill(&DeviceMemory::borrowed(0, region.address() as u64, 8), 0..8, 1);
        // The stand-in ends the process if the page goes before the fill has run.
        let unmap = thread::spawn(move || region.unmap(0..PAGE));
        while controls.calls("cuCtxSynchronize") == 0 {
            thread::yield_now();
        }
        assert_eq!(controls.calls("cuMemUnmap"), 0);
        drop(gate);
        unmap.join().unwrap().unwrap();
    });
}

#[test]
fn a_failure_at_any_call_of_a_mapping_leaves_no_memory_behind() {
    on_the_stand_in(|_, controls| {
        let (region, before) = (region(0, 2), controls.handles());
        for call in ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemsetD8Async"] {
            controls.fail(call, 2, 999);
            let error = region.map(0..2 * PAGE).expect_err(call);
            assert_eq!(error.kind(), ErrorKind::Io, "{call}");
            assert_eq!((controls.handles(), region.budget().usage().used), (before, 0), "{call}");
        }
        controls.fail_from("cuMemCreate", 1, 2);
        assert_eq!(region.map(0..PAGE).unwrap_err().kind(), ErrorKind::Full);
    });
}

#[test]
fn the_device_gets_back_even_a_page_that_once_failed_to_unmap() {
    on_the_stand_in(|_, controls| {
        let mapper = CudaMapper::new(0).unwrap();
        let books = || (mapper.available().unwrap(), controls.handles(), controls.reservations());
        let (before, region) = (books(), region(0, 2));
        region.map(0..2 * PAGE).unwrap();
        assert_eq!(books(), (before.0 - 2 * PAGE as u64, before.1 + 2, before.2 + 1));
        controls.fail("cuMemUnmap", 1, 999);
        drop(region);
        assert_eq!(books(), before);
    });
}
