//! What only the stand-in can be told and asked.

use std::{
    ffi::{CString, c_char},
    time::Duration,
};

/// The stand-in's controls. Functions go by their exported names, such as `cuMemAlloc_v2`.
pub struct Controls(());

/// While it lives, no queued copy or kernel starts.
#[must_use]
pub struct Pause(());

impl Controls {
    pub(crate) fn reset() -> Self {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInReset()) };
        Self(())
    }

    /// The `nth` call of `function` from now, counted from 1, does nothing and returns `status`.
    pub fn fail(&self, function: &str, nth: u32, status: i32) {
        Self::fail_times(function, nth, 1, status);
    }

    /// As [`fail`](Self::fail), and so does every later call.
    pub fn fail_from(&self, function: &str, nth: u32, status: i32) {
        Self::fail_times(function, nth, u32::MAX, status);
    }

    fn fail_times(function: &str, nth: u32, times: u32, status: i32) {
        let (name, nth, times) =
            (CString::new(function).unwrap_or_default(), nth.into(), times.into());
        // SAFETY: the signature in `driver/controls.cc`, and the name outlives the call.
        unsafe {
            call!(standInFail(name.as_ptr() => *const c_char, nth => u64, times => u64, status => i32))
        }
    }

    /// As after a kernel's fault: the device drops its queued work, host functions included, and
    /// calls on it return `status`. A status of 0 mends it.
    pub fn fault(&self, device: u32, status: i32) {
        assert!(device < 2, "the stand-in has two devices");
        // SAFETY: the signature in `driver/controls.cc`, and the device exists.
        unsafe { call!(standInFault(device => u32, status => i32)) }
    }

    /// Each queued copy, batch and kernel waits this long before it runs.
    pub fn delay(&self, delay: Duration) {
        let micros = delay.as_micros() as u64;
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInDelay(micros => u64)) }
    }

    /// Holds the copies and kernels of every stream. [`DeviceMemory`](crate::DeviceMemory) can
    /// still be read and written.
    pub fn pause(&self) -> Pause {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInPause(1 => i32)) };
        Pause(())
    }

    /// Makes `cuStreamWaitEvent` do nothing, and so too a wait for an event that another thread has
    /// recorded. That shows that a test needs the wait.
    pub fn ignore_event_waits(&self, ignore: bool) {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInIgnoreWaits(ignore.into() => i32)) }
    }

    /// From now on devices say that registered memory has other addresses for them, as under WSL2.
    pub fn deny_host_addresses(&self) {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInDenyHostAddresses()) }
    }

    /// The most bytes that one call has registered in this test.
    pub fn longest_registration(&self) -> u64 {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInLongestRegistration() -> u64) }
    }

    /// How often `function` was called in this test. `batched copies` counts the pieces of batches,
    /// `pageable copies` the pieces in host memory that is not pinned, `launched blocks` the blocks
    /// of all kernels, and `waits for other threads` the waits for an event that another thread has
    /// recorded.
    pub fn calls(&self, function: &str) -> u64 {
        let name = CString::new(function).unwrap_or_default();
        // SAFETY: the signature in `driver/controls.cc`, and the name outlives the call.
        unsafe { call!(standInCalls(name.as_ptr() => *const c_char) -> u64) }
    }

    /// How many allocations of device memory there are now.
    pub fn allocations(&self) -> u64 {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInRegions(0 => i32) -> u64) }
    }

    /// How many results of `cuMemCreate` still hold memory, by their handle or by a mapping.
    pub fn handles(&self) -> u64 {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInHandles() -> u64) }
    }

    /// How many ranges of device addresses are reserved now.
    pub fn reservations(&self) -> u64 {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInReservations() -> u64) }
    }

    /// How many ranges of host memory are registered now.
    pub fn registrations(&self) -> u64 {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInRegions(1 => i32) -> u64) }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        // SAFETY: the signature in `driver/controls.cc`.
        unsafe { call!(standInPause(-1 => i32)) }
    }
}
