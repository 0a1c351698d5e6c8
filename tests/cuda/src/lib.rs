//! A CUDA driver for tests: the real one where there is a GPU, and a stand-in elsewhere.
//!
//! The stand-in is a `libcuda.so` built from `driver/` and the product's own kernels. Each stream is
//! a thread. It ends the process with a message when a kernel makes a misaligned access or one
//! outside device and registered memory, and when memory is released that queued work uses. The CPU
//! faults on device memory, except while a copy or a kernel is at work in the same allocation.
//!
//! It says nothing about speed, or about races between the threads of one kernel.
//! `KVRACK_TEST_STAND_IN=1` picks it on a machine with a GPU too.
#![allow(unsafe_code)]

/// Calls a function of the loaded driver by name. Each argument is given with its C type.
macro_rules! call {
    ($name:ident($($value:expr => $kind:ty),*) $(-> $output:ty)?) => {{
        let function = $crate::library().get::<unsafe extern "C" fn($($kind),*) $(-> $output)?>(stringify!($name));
        function.unwrap_or_else(|error| panic!("{error}"))($($value),*)
    }};
}

mod controls;
mod engine;
#[cfg(test)]
mod tests;

use std::{
    env,
    path::PathBuf,
    process::Command,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

pub use controls::{Controls, Pause};
pub use engine::{DeviceMemory, Gate, Stream, is_mapped};
use libloading::Library;

/// The loaded driver. Tests take turns with it, since its controls hold for the whole process.
pub struct Driver {
    controls: Option<Controls>,
    _turn: MutexGuard<'static, ()>,
}

/// Loads the driver where the product will find it, waits for this test's turn, and resets the
/// controls. Call it before the product's first use of CUDA.
pub fn driver() -> Driver {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the symbol is only looked for.
    let stand_in = unsafe { library().get::<*const ()>("standInReset") }.is_ok();
    println!("CUDA driver: {}", if stand_in { "the stand-in" } else { "the real one" });
    Driver { controls: stand_in.then(Controls::reset), _turn }
}

impl Driver {
    /// The stand-in's controls. A real driver has none.
    pub fn stand_in(&self) -> Option<&Controls> {
        self.controls.as_ref()
    }

    /// How many devices there are. The stand-in has two.
    pub fn devices(&self) -> u32 {
        let mut count = 0;
        // SAFETY: the driver's signature, and it writes one `int`.
        unsafe { call!(cuDeviceGetCount(&raw mut count => *mut u32) -> i32) };
        count
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.controls.is_some() {
            Controls::reset();
        }
    }
}

/// The folder of a stand-in that lacks the `hidden` functions, for a child's `LD_LIBRARY_PATH`.
/// [`driver`] in that child gives this one.
pub fn folder(hidden: &[&str]) -> PathBuf {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/build")).args(hidden).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run tests/cuda/build: {error}"));
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "the stand-in libcuda does not build:\n{log}");
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

/// The driver's library, for calls that this crate does not wrap.
pub fn library() -> &'static Library {
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
        let forced = env::var_os("KVRACK_TEST_STAND_IN").is_some();
        let installed = ["libcuda.so", "libcuda.so.1"].into_iter().filter(|_| !forced);
        let built = || start(&folder(&[]).join("libcuda.so").to_string_lossy());
        let library = installed.filter_map(start).next().or_else(built);
        library.unwrap_or_else(|| panic!("the stand-in does not start; unset CUDA_VISIBLE_DEVICES"))
    });
    &LIBRARY
}

/// The library, if it loads and has a device.
fn start(name: &str) -> Option<Library> {
    // SAFETY: a CUDA driver may be loaded at any time, and this is the signature of `cuInit`.
    unsafe {
        let library = Library::new(name).ok()?;
        let status = library.get::<unsafe extern "C" fn(u32) -> i32>("cuInit").ok()?(0);
        (status == 0).then_some(library)
    }
}
