//! A loan is the page itself, and hints move it into and out of RAM.
#![allow(unsafe_code)]

use std::{
    fs,
    os::unix::fs::FileExt,
    thread,
    time::{Duration, Instant},
};

use kvrack_backend::{Buffer, Hint};
use serde_json::json;

use crate::{
    rig::{Disk, MIB, folder, overwrite, usage},
    subject::{assert_is, blob},
};

/// Whether the loan's first byte is in this process's resident set.
fn is_resident(loan: &Buffer) -> bool {
    let (page, mut entry) = (loan.span().addr().get() / rustix::param::page_size(), [0; 8]);
    let map = fs::File::open("/proc/self/pagemap").unwrap();
    map.read_exact_at(&mut entry, page as u64 * 8).unwrap();
    u64::from_ne_bytes(entry) >> 63 == 1
}

/// The share of the loan that is in the page cache, in percent.
fn cached(loan: &Buffer) -> usize {
    let (span, page) = (loan.span(), rustix::param::page_size());
    let skipped = span.addr().get() % page;
    let (start, len) = (span.cast::<u8>().as_ptr().wrapping_sub(skipped), span.len() + skipped);
    let mut states = vec![0; len.div_ceil(page)];
    // SAFETY: there is a state for each page of the range.
    assert_eq!(unsafe { libc::mincore(start.cast(), len, states.as_mut_ptr()) }, 0);
    100 * states.iter().filter(|state| *state & 1 == 1).count() / states.len()
}

#[test]
fn a_loan_is_the_files_own_memory() {
    let folder = folder();
    let disk = Disk::open(&folder, MIB);
    disk.put(&[(1, 5000)]);
    let loan = disk.borrow((1, 5000));
    assert!(loan.is_aligned());
    overwrite(&blob(&folder, 0), 4096, b"!");
    assert_eq!(loan.bytes().unwrap()[0], b'!');
}

#[test]
fn a_purge_leaves_the_resident_set_and_loses_no_byte() {
    let (folder, sample) = (folder(), (1, MIB));
    for options in [json!({}), json!({"path": folder.path()})] {
        let disk = Disk::open_with(options, 2 * MIB).unwrap();
        disk.put(&[sample]);
        let loan = disk.borrow(sample);
        for _ in ["dirty", "flushed"] {
            assert_is(&loan, sample);
            assert!(is_resident(&loan));
            disk.hint(sample, Hint::Purge);
            assert!(!is_resident(&loan));
            disk.flush();
        }
        assert_is(&loan, sample);
    }
}

#[test]
fn a_prefetch_reads_all_of_a_purged_page() {
    // Longer than the kernel reads ahead for one piece of advice.
    let (folder, sample) = (folder(), (1, 48 * MIB));
    let disk = Disk::open(&folder, 64 * MIB);
    disk.put(&[sample]);
    disk.flush();
    let loan = disk.borrow(sample);
    disk.hint(sample, Hint::Purge);
    assert!(cached(&loan) < 10);

    disk.hint(sample, Hint::Prefetch);
    // Nothing tells when those reads end. The deadline only keeps a failure from hanging.
    let deadline = Instant::now() + Duration::from_secs(30);
    while cached(&loan) < 100 {
        assert!(Instant::now() < deadline, "{}% was read", cached(&loan));
        thread::yield_now();
    }
    assert_is(&loan, sample);
}

#[test]
fn a_returned_page_is_given_back_by_the_next_change_or_flush() {
    let calls: [fn(&Disk); 4] = [
        |disk| disk.put(&[(2, 10)]),
        |disk| disk.remove(&[(2, 10)]),
        |disk| disk.resize(MIB).unwrap(),
        Disk::flush,
    ];
    for call in calls {
        let (folder, sample) = (folder(), (1, MIB));
        let disk = Disk::open(&folder, 2 * MIB);
        disk.put(&[sample]);
        let loan = disk.borrow(sample);
        disk.remove(&[sample]);
        assert!(usage(&folder) > MIB);
        drop(loan);
        call(&disk);
        assert!(usage(&folder) <= disk.charge([10]));
    }
}
