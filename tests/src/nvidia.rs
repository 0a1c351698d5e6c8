//! NVIDIA's real libraries, as `scripts/native-env` installs them, and what cuFile needs in order
//! to run without a GPU.
//!
//! Each function panics if what it gives cannot be had, so that no test passes without it.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_char, c_void},
    fs, mem,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::{Mutex, OnceLock, PoisonError},
};

/// The folder of the wheels, laid out as `site-packages`. It is installed on first use.
pub fn site() -> &'static Path {
    static SITE: OnceLock<PathBuf> = OnceLock::new();
    SITE.get_or_init(|| {
        env::var_os("KVRACK_TEST_NATIVE").map(PathBuf::from).unwrap_or_else(|| {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/native-env");
            String::from_utf8_lossy(&run(Command::new(script).arg("--path"))).trim_end().into()
        })
    })
}

fn installed(path: &str) -> PathBuf {
    let path = site().join(path);
    assert!(path.exists(), "{} is missing; run eval \"$(scripts/native-env)\"", path.display());
    path
}

/// `libcufile.so.0`.
pub fn cufile() -> PathBuf {
    installed("nvidia/cu13/lib/libcufile.so.0")
}

/// `libnixl_capi.so`.
pub fn nixl() -> PathBuf {
    installed(".nixl_cu13.mesonpy.libs/libnixl_capi.so")
}

/// `libnvrtc.so.12`. Its `libnvrtc-builtins` is beside it.
pub fn nvrtc() -> PathBuf {
    installed("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
}

/// The `ptxas` program.
pub fn ptxas() -> PathBuf {
    installed("nvidia/cuda_nvcc/bin/ptxas")
}

/// The folder of CUDA 12's `cuda.h`.
pub fn cuda_headers() -> PathBuf {
    installed("nvidia/cuda_runtime/include")
}

/// Builds `tests/cufile/{source}` into a shared library called `name`, beside the test's program.
pub fn build(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let program = env::current_exe().unwrap_or_else(|error| panic!("no path to here: {error}"));
    let library = program.with_file_name(name);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains(&library) {
        // Another process may have the old one loaded.
        let fresh = library.with_extension(process::id().to_string());
        run(Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"])
            .arg(&fresh)
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("cufile").join(source))
            .arg("-I")
            .arg(installed("nvidia/cu13/include"))
            .args(flags)
            .arg("-ldl"));
        fs::rename(fresh, &library).unwrap_or_else(|error| panic!("cannot place {name}: {error}"));
        built.push(library.clone());
    }
    library
}

fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn has_module_list() -> bool {
    Path::new("/proc/modules").exists()
}

/// Has a child process see an empty `/proc/modules` where there is none, so that cuFile starts.
pub fn with_module_list(command: &mut Command) -> &mut Command {
    if has_module_list() {
        return command;
    }
    command.env("LD_PRELOAD", build("module_list.c", "empty-list.so", &["-DLIST=\"/dev/null\""]))
}

/// Has a child process see no `/proc/modules`.
pub fn without_module_list(command: &mut Command) -> &mut Command {
    command.env("LD_PRELOAD", build("module_list.c", "no-list.so", &["-DLIST=\"\""]))
}

/// Does for this test program what [`with_module_list`] does for a child. Put it at the top level.
#[macro_export]
macro_rules! present_module_list {
    () => {
        // The linker exports it, because it takes the place of the C library's.
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn fopen64(
            path: *const ::std::ffi::c_char,
            mode: *const ::std::ffi::c_char,
        ) -> *mut ::std::ffi::c_void {
            // SAFETY: the arguments are the caller's.
            unsafe { $crate::nvidia::open_with_module_list(path, mode) }
        }
    };
}

/// # Safety
///
/// As `fopen64`.
#[doc(hidden)]
pub unsafe fn open_with_module_list(path: *const c_char, mode: *const c_char) -> *mut c_void {
    type Open = unsafe extern "C" fn(*const c_char, *const c_char) -> *mut c_void;
    // SAFETY: the path is a C string, and the next `fopen64` is the C library's.
    unsafe {
        let is_missing = CStr::from_ptr(path) == c"/proc/modules" && !has_module_list();
        let next = libc::dlsym(libc::RTLD_NEXT, c"fopen64".as_ptr());
        let path = if is_missing { c"/dev/null".as_ptr() } else { path };
        mem::transmute::<*mut c_void, Open>(next)(path, mode)
    }
}
