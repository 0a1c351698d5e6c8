//! What the disk cannot read is damage, and no signal.

use kvrack_backend::ErrorKind;
use seccompiler::SeccompCmpOp;

use crate::{
    rig::{Disk, KIB, MIB, Sample, folder},
    seccomp::refusing,
    subject::assert_is,
};

const SAMPLE: Sample = (1, 300 * KIB);

/// Runs `test` on a reopened store, where the kernel answers a request to fault pages in so.
fn populating_gives(errno: i32, test: impl Fn(&Disk) + Sync) {
    let folder = folder();
    Disk::open(&folder, MIB).put(&[SAMPLE]);
    let populate = (2, SeccompCmpOp::Eq, libc::MADV_POPULATE_READ as usize);
    refusing(libc::SYS_madvise, Some(populate), errno, || test(&Disk::open(&folder, MIB)));
}

fn assert_damaged(disk: &Disk) {
    assert_eq!(disk.try_borrow(SAMPLE).err().map(|it| it.kind()), Some(ErrorKind::Damaged));
}

#[test]
fn a_page_that_would_raise_a_signal_is_not_lent() {
    populating_gives(libc::EFAULT, assert_damaged);
    populating_gives(libc::EHWPOISON, assert_damaged);
}

#[test]
fn a_kernel_that_cannot_fault_pages_in_reads_them_instead() {
    populating_gives(libc::EINVAL, |disk| assert_is(&disk.borrow(SAMPLE), SAMPLE));
    // Past the head, which is all that a start reads.
    let payload = (3, SeccompCmpOp::Gt, 200 * KIB);
    refusing(libc::SYS_pread64, Some(payload), libc::EIO, || {
        populating_gives(libc::EINVAL, assert_damaged);
    });
}
