//! The stand-in catches what it claims to. Each case runs in a child, since a report ends it.
#![allow(clippy::undocumented_unsafe_blocks, reason = "every block is a call of the stand-in")]

use std::{env, os::unix::process::ExitStatusExt, process::Command, thread};

use crate::{Controls, DeviceMemory, Driver, Stream, driver, folder, library};

const PTX: &[u8] = b".entry probe(.param .u64 to, .param .u64 from, .param .u32 count)\0";
const CHILD: &str = "KVRACK_TEST_CHILD";

/// Runs the calling test again in a child, where it runs `case`. `outcome` is a part of the child's
/// signal and output.
fn expect(outcome: &str, hidden: &[&str], case: impl FnOnce(&Driver, &Controls)) {
    if env::var_os(CHILD).is_some() {
        let driver = driver();
        return case(&driver, driver.stand_in().unwrap());
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(CHILD, "1")
        .env("LD_LIBRARY_PATH", folder(hidden))
        .env_remove("KVRACK_TEST_STAND_IN")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let text = format!("signal {:?}\n{text}", output.status.signal());
    assert!(text.contains(outcome), "{text}");
}

fn passes(case: impl FnOnce(&Driver, &Controls)) {
    expect("1 passed", &[], case);
}

fn bind(device: u32) {
    let mut context = 0;
    unsafe {
        call!(cuDevicePrimaryCtxRetain(&raw mut context => *mut usize, device => u32) -> i32);
        call!(cuCtxSetCurrent(context => usize) -> i32);
    }
}

/// Queues a kernel on device 0 that copies `count` times 16 bytes.
fn launch(stream: &Stream, to: u64, from: u64, count: u64) -> i32 {
    bind(0);
    let (mut module, mut kernel) = (0, 0);
    let parameters = [&raw const to, &raw const from, &raw const count];
    unsafe {
        call!(cuModuleLoadData(&raw mut module => *mut usize, PTX.as_ptr() => *const u8) -> i32);
        call!(cuModuleGetFunction(&raw mut kernel => *mut usize, module => usize, c"probe".as_ptr().cast() => *const u8) -> i32);
        call!(cuLaunchKernel(
            kernel => usize, 2 => u32, 1 => u32, 1 => u32, 3 => u32, 1 => u32, 1 => u32, 0 => u32,
            stream.handle() => usize, parameters.as_ptr() => *const *const u64, 0 => usize
        ) -> i32)
    }
}

/// Has a kernel copy into 64 bytes of device memory, from where `from` says given their address.
fn run(driver: &Driver, count: u64, from: impl FnOnce(u64) -> u64) -> Vec<u8> {
    let (memory, stream) = (driver.upload(0, &[0; 64]), driver.stream(0));
    let start = memory.range().start;
    assert_eq!(launch(&stream, start, from(start), count), 0);
    stream.synchronize();
    memory.read()
}

#[test]
fn a_kernel_reads_registered_memory() {
    passes(|driver, controls| {
        let host = [u128::MAX; 4];
        let at = host.as_ptr() as u64;
        let register =
            || unsafe { call!(cuMemHostRegister_v2(at => u64, 64 => usize, 0 => u32) -> i32) };
        assert_eq!(register(), 201, "no context is current");
        bind(0);
        assert_eq!([register(), register()], [0, 712]);
        assert_eq!(controls.registrations(), 1);
        assert_eq!(run(driver, 4, |_| at), [255; 64]);
    });
}

#[test]
fn a_kernel_in_unregistered_memory_is_reported() {
    let host = [0_u128; 4];
    expect("outside device", &[], |driver, _| drop(run(driver, 4, |_| host.as_ptr() as u64)));
}

#[test]
fn a_kernel_past_the_end_is_reported() {
    expect("outside device", &[], |driver, _| drop(run(driver, 5, |start| start)));
}

#[test]
fn a_misaligned_access_is_reported() {
    expect("misaligned", &[], |driver, _| drop(run(driver, 1, |start| start + 24)));
}

#[test]
fn a_kernel_in_another_devices_memory_is_reported() {
    expect("another device", &[], |driver, _| {
        let other = driver.upload(1, &[0; 64]);
        run(driver, 4, |_| other.range().start);
    });
}

#[test]
fn the_cpu_faults_on_device_memory() {
    expect("signal Some(11)", &[], |driver, _| {
        let memory = driver.upload(0, &[1]);
        unsafe { (memory.range().start as *const u8).read_volatile() };
    });
}

#[test]
fn freeing_what_queued_work_uses_is_reported() {
    expect("released while queued", &[], |driver, controls| {
        let (_pause, memory) = (controls.pause(), driver.upload(0, &[0]));
        driver.stream(0).fill(&memory, 0..1, 1);
    });
}

#[test]
fn streams_are_ordered_by_events_and_by_nothing_else() {
    passes(|driver, controls| {
        for ignore in [false, true] {
            controls.ignore_event_waits(ignore);
            let (first, second) = (driver.stream(0), driver.stream(0));
            let (from, to) = (driver.upload(0, &[0]), driver.upload(0, &[9]));
            let (gate, mut event) = (first.gate(), 0);
            first.fill(&from, 0..1, 7);
            bind(0);
            unsafe {
                call!(cuEventCreate(&raw mut event => *mut usize, 0 => u32) -> i32);
                call!(cuEventRecord(event => usize, first.handle() => usize) -> i32);
                call!(cuStreamWaitEvent(second.handle() => usize, event => usize, 0 => u32) -> i32);
                assert_eq!(call!(cuEventQuery(event => usize) -> i32), 600);
            }
            second.copy(&to, &from);
            if ignore {
                second.synchronize();
            }
            drop(gate);
            first.synchronize();
            second.synchronize();
            assert_eq!(to.read(), [if ignore { 0 } else { 7 }]);
        }
    });
}

#[test]
fn the_chosen_call_fails_and_a_fault_stays() {
    passes(|driver, controls| {
        let stream = driver.stream(0);
        let query = || unsafe { call!(cuStreamQuery(stream.handle() => usize) -> i32) };
        controls.fail("cuStreamQuery", 2, 999);
        assert_eq!([query(), query(), query()], [0, 999, 0]);
        controls.fault(0, 700);
        assert_eq!([query(), query()], [700, 700]);
        assert_eq!(controls.calls("cuStreamQuery"), 5);
        assert_eq!(launch(&driver.stream(1), 0, 0, 0), 700);
    });
}

#[test]
fn a_hidden_function_is_missing() {
    expect("1 passed", &["cuMemcpyBatchAsync"], |_, _| {
        let has = |name| unsafe { library().get::<*const ()>(name) }.is_ok();
        assert!(has("cuMemcpyAsync") && !has("cuMemcpyBatchAsync"));
    });
}

const PAGE: u64 = 2 << 20;

/// Pinned memory of device 0, fit for RDMA.
fn create(len: u64) -> Result<u64, i32> {
    let (mut handle, properties) = (0, [1_u32, 0, 1, 0, 0, 0, 1 << 8, 0]);
    let properties = properties.as_ptr();
    match unsafe {
        call!(cuMemCreate(&raw mut handle => *mut u64, len => u64, properties => *const u32, 0 => u64) -> i32)
    } {
        0 => Ok(handle),
        status => Err(status),
    }
}

/// A reservation of two pages, all mapped by one handle, with no access set.
fn mapping() -> (u64, u64) {
    let (mut at, len, handle) = (0, 2 * PAGE, create(2 * PAGE).unwrap());
    unsafe {
        call!(cuMemAddressReserve(&raw mut at => *mut u64, len => u64, 0 => u64, 0 => u64, 0 => u64) -> i32);
        let map =
            || call!(cuMemMap(at => u64, len => u64, 0 => u64, handle => u64, 0 => u64) -> i32);
        assert_eq!([map(), map()], [0, 1]);
    }
    (at, handle)
}

fn unmap(at: u64, len: u64) -> i32 {
    unsafe { call!(cuMemUnmap(at => u64, len => u64) -> i32) }
}

#[test]
fn virtual_memory_is_finite_and_goes_only_whole() {
    passes(|_, controls| {
        assert_eq!([create(PAGE / 2), create(8 << 30)], [Err(1), Err(2)]);
        let (at, handle) = mapping();
        let free = || unsafe { call!(cuMemAddressFree(at => u64, 2 * PAGE => u64) -> i32) };
        assert_eq!([unmap(at, PAGE), free(), unmap(at, 2 * PAGE), free()], [1, 1, 0, 0]);
        assert_eq!(controls.handles(), 1, "the handle keeps the memory");
        let release = || unsafe { call!(cuMemRelease(handle => u64) -> i32) };
        assert_eq!([release(), release()], [0, 1]);
        assert_eq!(controls.handles(), 0);
    });
}

#[test]
fn a_kernel_in_a_mapping_with_no_access_is_reported() {
    expect("no access set", &[], |driver, _| drop(run(driver, 4, |_| mapping().0)));
}

#[test]
fn unmapping_under_queued_work_is_reported() {
    expect("unmapped while queued", &[], |driver, controls| {
        let ((at, _), access) = (mapping(), [1_u32, 0, 3]);
        unsafe {
            call!(cuMemSetAccess(at => u64, 2 * PAGE => u64, access.as_ptr() => *const u32, 1 => u64) -> i32)
        };
        let _pause = controls.pause();
        driver.stream(0).fill(&DeviceMemory::borrowed(0, at, 8), 0..8, 1);
        unmap(at, 2 * PAGE);
    });
}
