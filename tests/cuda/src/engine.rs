//! An engine's side of a test, on either driver: device memory, and a stream with work on it.
//!
//! Nothing here leaves a context current, so the product must bind its own.

use std::{mem::ManuallyDrop, ops::Range, sync::mpsc, thread, time::Duration};

use crate::Driver;

/// Calls the driver with `$device`'s primary context current, and panics if it fails.
macro_rules! on {
    ($device:expr, $name:ident $arguments:tt) => {{
        let _bound = Bound::to($device);
        let status = call!($name $arguments -> i32);
        assert!(status == 0 || thread::panicking(), "{} gave {status}", stringify!($name));
    }};
}

struct Bound;

impl Bound {
    /// The context is never released, as an engine's is not.
    fn to(device: u32) -> Self {
        let mut context = 0;
        // SAFETY: the driver's signatures. The first call writes one handle.
        let status = unsafe {
            call!(cuDevicePrimaryCtxRetain(&raw mut context => *mut usize, device => u32) -> i32);
            call!(cuCtxPushCurrent_v2(context => usize) -> i32)
        };
        assert_eq!(status, 0, "device {device} has no context");
        Self
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        // SAFETY: the driver's signature, which allows a null pointer.
        unsafe { call!(cuCtxPopCurrent_v2(0 => usize) -> i32) };
    }
}

/// Whether the driver has memory behind an address.
pub fn is_mapped(address: u64) -> bool {
    const MEMORY_TYPE: u32 = 2;
    let (_bound, mut kind) = (Bound::to(0), 0);
    // SAFETY: the driver's signature, and this attribute is one integer.
    let status = unsafe {
        call!(cuPointerGetAttribute(&raw mut kind => *mut u32, MEMORY_TYPE => u32, address => u64) -> i32)
    };
    status == 0 && kind != 0
}

/// One allocation on a device.
pub struct DeviceMemory {
    device: u32,
    start: u64,
    len: usize,
}

/// A stream that is ordered against no other.
pub struct Stream {
    device: u32,
    handle: usize,
}

/// While it lives, its stream goes no further.
#[must_use]
pub struct Gate {
    _closed: mpsc::Sender<()>,
}

impl Driver {
    /// New memory on `device`, with a copy of `bytes`.
    pub fn upload(&self, device: u32, bytes: &[u8]) -> DeviceMemory {
        let (mut start, len) = (0, bytes.len());
        // SAFETY: the driver's signature, and it writes one address.
        unsafe { on!(device, cuMemAlloc_v2(&raw mut start => *mut u64, len => usize)) };
        let memory = DeviceMemory { device, start, len };
        memory.write(0, bytes);
        memory
    }

    /// A new stream on `device`.
    pub fn stream(&self, device: u32) -> Stream {
        const NON_BLOCKING: u32 = 1;
        let mut handle = 0;
        // SAFETY: the driver's signature, and it writes one handle.
        unsafe { on!(device, cuStreamCreate(&raw mut handle => *mut usize, NON_BLOCKING => u32)) };
        Stream { device, handle }
    }
}

impl DeviceMemory {
    /// Device memory that someone else owns, such as a mapping.
    pub fn borrowed(device: u32, start: u64, len: usize) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self { device, start, len })
    }

    /// Its device addresses.
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.len as u64
    }

    /// What it holds now. This waits for no [`Stream`].
    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        let to = bytes.as_mut_ptr();
        // SAFETY: the driver's signature, and both sides have `len` bytes.
        unsafe {
            on!(self.device, cuMemcpyDtoH_v2(to => *mut u8, self.start => u64, self.len => usize))
        };
        bytes
    }

    /// Writes at `offset`, and waits until the bytes are there.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let (to, from) = (self.at(offset..offset + bytes.len()), bytes.as_ptr());
        // SAFETY: the driver's signatures, and both sides have that many bytes.
        unsafe {
            on!(self.device, cuMemcpyHtoD_v2(to => u64, from => *const u8, bytes.len() => usize));
            on!(self.device, cuStreamSynchronize(0 => usize));
        }
    }

    fn at(&self, bytes: Range<usize>) -> u64 {
        assert!(bytes.end <= self.len, "{bytes:?} is outside {} bytes", self.len);
        self.start + bytes.start as u64
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let _bound = Bound::to(self.device);
        // SAFETY: the driver's signature, and this value owns the allocation.
        unsafe { call!(cuMemFree_v2(self.start => u64) -> i32) };
    }
}

type Task = Box<dyn FnOnce() + Send>;

impl Stream {
    /// The `CUstream`.
    pub fn handle(&self) -> usize {
        self.handle
    }

    /// Queues a write of `byte` over `bytes` of `memory`.
    pub fn fill(&self, memory: &DeviceMemory, bytes: Range<usize>, byte: u8) {
        let (len, to) = (bytes.len(), memory.at(bytes));
        // SAFETY: the driver's signature, and the range is in the allocation.
        unsafe {
            on!(self.device, cuMemsetD8Async(to => u64, byte => u8, len => usize, self.handle => usize))
        }
    }

    /// Queues a copy of all of `from` to the start of `to`.
    pub fn copy(&self, to: &DeviceMemory, from: &DeviceMemory) {
        let (to, len, from) = (to.at(0..from.len), from.len, from.start);
        // SAFETY: the driver's signature, and both sides have `len` bytes.
        unsafe {
            on!(self.device, cuMemcpyDtoDAsync_v2(to => u64, from => u64, len => usize, self.handle => usize))
        }
    }

    /// Queues a wait for the gate to drop.
    pub fn gate(&self) -> Gate {
        let (_closed, opened) = mpsc::channel();
        self.run(Box::new(move || opened.recv().unwrap_or_default()));
        Gate { _closed }
    }

    /// Queues a wait of `delay`.
    pub fn delay(&self, delay: Duration) {
        self.run(Box::new(move || thread::sleep(delay)));
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) {
        // SAFETY: the driver's signature, and the stream is alive.
        unsafe { on!(self.device, cuStreamSynchronize(self.handle => usize)) }
    }

    fn run(&self, task: Task) {
        type Callback = unsafe extern "C" fn(*mut Task);
        unsafe extern "C" fn callback(task: *mut Task) {
            // SAFETY: the box below, which the driver hands over once.
            unsafe { Box::from_raw(task)() }
        }
        let task = Box::into_raw(Box::new(task));
        // SAFETY: the driver's signature, and the stream is alive.
        unsafe {
            on!(self.device, cuLaunchHostFunc(self.handle => usize, callback => Callback, task => *mut Task))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _bound = Bound::to(self.device);
        // SAFETY: the driver's signature, and this value owns the stream.
        unsafe { call!(cuStreamDestroy_v2(self.handle => usize) -> i32) };
    }
}
