//! The backend that `rig` opens, and what only it can do.

use std::{
    fs,
    path::{Path, PathBuf},
};

use kvrack_backend::{Buffer, Factory, Hint, Result};
use serde_json::{Value, json};

use crate::rig::{Disk, Sample, file, record};

/// Where folders are made. The system's temporary folder may be in RAM.
pub(crate) const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

pub(crate) fn factory() -> impl Factory {
    kvrack_mmap::MmapFactory
}

/// Blobs are small, so that a test has several.
pub(crate) fn engines() -> Vec<Value> {
    vec![json!({"blob_size": "256KiB"})]
}

pub(crate) fn index(folder: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(file(folder, "json")).unwrap()).unwrap()
}

pub(crate) fn blob(folder: impl AsRef<Path>, number: usize) -> PathBuf {
    folder.as_ref().join(index(&folder)["blobs"][number]["file"].as_str().unwrap())
}

#[track_caller]
pub(crate) fn assert_is(loan: &Buffer, sample: Sample) {
    assert!(loan.bytes() == record(sample).payload.bytes(), "wrong bytes in {sample:?}");
}

impl Disk {
    pub(crate) fn try_borrow(&self, sample: Sample) -> Result<Buffer> {
        let mut loans = self.runtime.block_on(self.backend.borrow(vec![record(sample).key]));
        Ok(loans.remove(0)?.unwrap().payload)
    }

    pub(crate) fn borrow(&self, sample: Sample) -> Buffer {
        self.try_borrow(sample).unwrap()
    }

    pub(crate) fn hint(&self, sample: Sample, hint: Hint) {
        self.runtime.block_on(self.backend.hint(vec![record(sample).key], hint)).unwrap();
    }

    #[track_caller]
    pub(crate) fn assert_lost(&self, records: u64, notice: &str) {
        assert!(self.notices().contains(notice), "{}", self.notices());
        assert_eq!(self.backend.info().lost_records, records);
    }
}
