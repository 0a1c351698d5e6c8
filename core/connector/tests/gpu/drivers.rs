//! Drivers that are missing, old or broken. A process loads one for good, so each test has a child.

use std::{env, process::Command, thread};

use kvrack_backend::{Error, ErrorKind};
use kvrack_connector::{Layout, PagedMemory};
use kvrack_stand_in_cuda::{driver, folder};

use crate::rig::{Engine, WAYS, left_out};

const CHILD: &str = "KVRACK_TEST_CHILD";

/// In the parent, runs this test again in a child and checks that it passes.
fn is_child(prepare: impl FnOnce(&mut Command) -> &mut Command) -> bool {
    if env::var_os(CHILD).is_some() {
        return true;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(CHILD, "1");
    let output = prepare(&mut command).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    false
}

/// The child has the stand-in without these functions, on a machine with a GPU too.
fn is_child_without(hidden: &[&str]) -> bool {
    is_child(|it| it.env("LD_LIBRARY_PATH", folder(hidden)).env_remove("KVRACK_TEST_STAND_IN"))
}

fn refusal() -> Error {
    let layout = Layout::pages(1, 1, 16, 1).unwrap();
    // SAFETY: nothing is copied.
    unsafe { PagedMemory::on_device(&layout, 0, Some(4096..8192)) }.unwrap_err()
}

#[track_caller]
fn assert_unsupported(words: &str) {
    let error = refusal();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(words), "{error}");
}

#[test]
fn no_driver_is_an_error_with_the_fix() {
    if std::path::Path::new("/dev/nvidiactl").exists() {
        return left_out("this machine has a driver");
    }
    if is_child(|it| it.env_remove("LD_LIBRARY_PATH")) {
        assert_unsupported("cannot load libcuda.so.1; install the NVIDIA driver");
    }
}

#[test]
fn a_missing_symbol_is_an_error_with_the_fix() {
    if is_child_without(&["cuLaunchKernel"]) {
        assert_unsupported("libcuda has no cuLaunchKernel; upgrade the NVIDIA driver");
    }
}

#[tokio::test]
async fn a_driver_without_batches_copies_one_run_at_a_time() {
    if is_child_without(&["cuMemcpyBatchAsync"]) {
        let driver = driver();
        Engine::pinned(&driver, 0).await.round_trip().await;
        assert_eq!(controls!(driver).calls("cuMemcpyAsync"), (8 + 8) * 4);
    }
}

/// The stand-in ends the process on a batch of such memory.
#[tokio::test]
async fn a_device_with_other_addresses_for_registered_memory_gets_no_batch() {
    if !is_child_without(&[]) {
        return;
    }
    let driver = driver();
    let controls = controls!(driver);
    controls.deny_host_addresses();
    for way in WAYS {
        Engine::pinned(&driver, way).await.round_trip().await;
    }
    assert_eq!(controls.calls("cuMemcpyBatchAsync"), 0);
    assert_ne!(controls.calls("cuLaunchKernel"), 0);
}

#[tokio::test]
async fn a_start_that_fails_says_why_and_can_be_tried_again() {
    if !is_child_without(&[]) {
        return;
    }
    let driver = driver();
    let controls = controls!(driver);
    for (function, code, fix) in [
        ("cuInit", 100, "CUDA_VISIBLE_DEVICES"),
        ("cuInit", 34, "the toolkit's stub"),
        ("cuDevicePrimaryCtxRetain", 123_456, "(123456); check the GPU"),
        ("cuModuleLoadData", 222, "upgrade the NVIDIA driver"),
        ("cuStreamCreate", 999, "nvidia-smi"),
        ("cuMemAlloc_v2", 2, "free some memory"),
    ] {
        controls.fail(function, 1, code);
        let error = refusal().to_string();
        assert!(error.contains(function) && error.contains(fix), "{error}");
    }
    controls.fail_from("cuMemcpyBatchAsync", 1, 801);
    Engine::pinned(&driver, 0).await.round_trip().await;
}

#[tokio::test]
async fn a_forked_child_is_refused_and_does_not_hang() {
    if !is_child_without(&[]) {
        return;
    }
    Engine::pinned(&driver(), 0).await.round_trip().await;
    // SAFETY: the child only makes an error, and leaves without unwinding.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::_exit(i32::from(!refusal().to_string().contains("start workers with spawn")));
        }
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0);
    }
}
