//! The cuFile of `tests/cufile/stand_in.c`, as the backend that `rig` opens.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::atomic::{AtomicI64, Ordering::SeqCst},
};

use kvrack_tests::{cuda, nvidia};
use serde_json::{Value, json};

pub(crate) const SCRATCH: &str = "/dev/shm";

pub(crate) fn factory() -> kvrack_gds::GdsFactory {
    kvrack_gds::GdsFactory
}

pub(crate) fn engines() -> Vec<Value> {
    vec![json!({"cufile": library()})]
}

pub(crate) fn library() -> PathBuf {
    nvidia::build("stand_in.c", "stand-in-cufile.so", &[])
}

#[repr(transparent)]
pub(crate) struct Knob(AtomicI64);

impl Knob {
    pub(crate) fn get(&self) -> i64 {
        self.0.load(SeqCst)
    }

    pub(crate) fn set(&self, value: i64) {
        self.0.store(value, SeqCst);
    }
}

#[repr(C)]
pub(crate) struct Knobs {
    /// The codes that calls give.
    pub(crate) open_error: Knob,
    pub(crate) file_error: Knob,
    pub(crate) memory_error: Knob,
    pub(crate) set_up_error: Knob,
    pub(crate) submit_error: Knob,
    /// A piece at this offset gives -1, with this `errno`.
    pub(crate) bad_offset: Knob,
    pub(crate) bad_errno: Knob,
    pub(crate) most_per_call: Knob,
    pub(crate) direct_storage: Knob,
    /// So many polls of a batch fail, with no event.
    pub(crate) failed_polls: Knob,
    /// How many there are now.
    pub(crate) files: Knob,
    pub(crate) registrations: Knob,
    pub(crate) batches: Knob,
    /// Totals.
    pub(crate) submissions: Knob,
    pub(crate) device_bytes: Knob,
    pub(crate) unregistered_bytes: Knob,
}

/// Waits for this test's turn with both libraries, and zeroes the knobs.
pub(crate) fn turn() -> (cuda::Driver, &'static Knobs) {
    let (driver, path) = (cuda::driver(), CString::new(library().as_os_str().as_bytes()).unwrap());
    // SAFETY: the library is never unloaded, its `knobs` has this layout, and it is idle now.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        let knobs = libc::dlsym(library, c"knobs".as_ptr()).cast::<Knobs>();
        assert!(!library.is_null() && !knobs.is_null());
        knobs.write_bytes(0, 1);
        (driver, &*knobs)
    }
}
