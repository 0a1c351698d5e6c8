//! The committed PTX is what the pinned NVRTC makes of the sources, and it fits in registers.
#![cfg(test)]
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    process::Command,
    ptr::{null, null_mut},
};

use kvrack_tests::nvidia;
use libloading::Library;

/// Each source, and how many kernels it has.
const SOURCES: [(&str, usize); 2] = [("paged", 2), ("checksum", 1)];
/// That of CUDA 11.0.
const VERSION: &str = ".version 7.0";
const REGENERATE: &str = "KVRACK_TEST_WRITE_PTX=1 cargo test -p kvrack-cuda --test ptx";

fn path(name: &str, extension: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name).with_extension(extension)
}

fn compile(nvrtc: &Library, source: &Path) -> String {
    type Program = *mut c_void;
    type Text = *const c_char;
    type Create = unsafe extern "C" fn(*mut Program, Text, Text, c_int, Text, Text) -> c_int;
    type Compile = unsafe extern "C" fn(Program, c_int, *const Text) -> c_int;
    type Get<T> = unsafe extern "C" fn(Program, *mut T) -> c_int;

    let source = CString::new(fs::read(source).unwrap()).unwrap();
    let (mut program, options) = (null_mut(), [c"--gpu-architecture=compute_70".as_ptr()]);
    // SAFETY: the types are those of nvrtc.h, and each text is given the room that it asks for.
    unsafe {
        let create = nvrtc.get::<Create>("nvrtcCreateProgram").unwrap();
        assert_eq!(create(&mut program, source.as_ptr(), null(), 0, null(), null()), 0);
        let text = |getter: &str| {
            let mut len = 0;
            nvrtc.get::<Get<usize>>(format!("{getter}Size")).unwrap()(program, &mut len);
            let mut bytes = vec![0; len];
            nvrtc.get::<Get<u8>>(getter).unwrap()(program, bytes.as_mut_ptr());
            CString::from_vec_with_nul(bytes).unwrap().into_string().unwrap()
        };
        let code =
            nvrtc.get::<Compile>("nvrtcCompileProgram").unwrap()(program, 1, options.as_ptr());
        assert_eq!(code, 0, "{}", text("nvrtcGetProgramLog"));
        text("nvrtcGetPTX")
    }
}

/// NVRTC names its own version, which older drivers refuse. ptxas checks that the code fits this.
fn backdated(ptx: &str) -> String {
    let version = ptx.lines().find(|line| line.starts_with(".version ")).unwrap();
    ptx.replacen(version, VERSION, 1)
}

/// What ptxas says of each kernel's stack and spills.
fn usage(ptx: &Path, architecture: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut ptxas = Command::new(nvidia::ptxas());
    ptxas.args(["--verbose", "--gpu-name", architecture]).arg(ptx).current_dir(&folder);
    let output = ptxas.output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{report}");
    report.lines().filter(|line| line.contains("spill")).map(|line| line.trim().into()).collect()
}

#[test]
fn the_ptx_is_fresh_and_spills_nothing() {
    // SAFETY: it is NVIDIA's library.
    let nvrtc = unsafe { Library::new(nvidia::nvrtc()) }.unwrap();
    for (name, kernels) in SOURCES {
        let (fresh, ptx) = (backdated(&compile(&nvrtc, &path(name, "cu"))), path(name, "ptx"));
        if env::var_os("KVRACK_TEST_WRITE_PTX").is_some() {
            fs::write(&ptx, &fresh).unwrap();
        }
        assert!(
            fs::read_to_string(&ptx).unwrap() == fresh,
            "{name}.ptx is stale; run {REGENERATE}"
        );
        for architecture in ["sm_80", "sm_90"] {
            let clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            assert_eq!(usage(&ptx, architecture), vec![clean; kernels], "{name} on {architecture}");
        }
    }
    let paged = fs::read_to_string(path("paged", "ptx")).unwrap();
    assert!(paged.contains(".v4.u32"), "the copy kernels have lost their 16-byte accesses");
}
