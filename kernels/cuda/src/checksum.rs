//! The stored checksum, of bytes that are on a device.

use std::{iter, slice};

use crate::{
    Device, DeviceMemory, PinnedMemory, Result, Stream,
    kernel::{Kernel, THREADS, parameter},
    memory::host,
};

const PTX: &str = concat!(include_str!("checksum.ptx"), "\0");
const POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;
const MAX_BLOCKS: usize = 8;
/// A thread's least share, and a cache line's multiple.
const GRAIN: usize = 256;
const SLICES: usize = 8 * 256;

/// Sums device memory as [`kvrack_kernels::checksum`] sums the host's, on a stream of its own.
#[derive(Debug)]
pub struct Summer {
    stream: Stream,
    kernel: Kernel,
    tables: DeviceMemory,
    /// One for each thread, which writes it straight to the host.
    sums: PinnedMemory,
}

impl Summer {
    /// Loads the kernel and its tables.
    pub fn new(device: &Device) -> Result<Self> {
        let [kernel] = Kernel::load(device, PTX, [c"kvrack_checksum"])?;
        let values = tables();
        let len = size_of_val(&*values);
        let (stream, tables) = (device.stream()?, device.allocate(len)?);
        let sums = device.allocate_pinned(MAX_BLOCKS * THREADS as usize * size_of::<u64>())?;
        // SAFETY: both have `len` bytes, and outlive the wait.
        unsafe { stream.copy(tables.address(), values.as_ptr().expose_provenance() as u64, len) }?;
        stream.finish().inspect_err(|_| drop(stream.drain()))?;
        Ok(Self { stream, kernel, tables, sums })
    }

    /// Sleeps until the sum is there.
    ///
    /// # Safety
    ///
    /// The range is memory of this device, which nothing writes meanwhile.
    pub unsafe fn sum(&mut self, address: u64, len: usize) -> Result<u64> {
        let blocks = len.div_ceil(GRAIN * THREADS as usize).clamp(1, MAX_BLOCKS);
        let threads = blocks * THREADS as usize;
        let share = len.div_ceil(threads).next_multiple_of(GRAIN);
        let (slices, _bound) = (self.tables.address(), self.stream.device.bind()?);
        let powers = slices + (SLICES * size_of::<u64>()) as u64;
        let sums = self.stream.device.mapped(self.sums.address())?;
        let values = [address, len as u64, share as u64, slices, powers, sums];
        // SAFETY: all six parameters have 64 bits, and `sums` has room for every thread.
        unsafe {
            self.kernel.launch(&self.stream, blocks as u32, &mut values.each_ref().map(parameter))
        }?;
        self.stream.finish().inspect_err(|_| drop(self.stream.drain()))?;
        // SAFETY: the kernel has written this many, and has ended.
        let sums = unsafe { slice::from_raw_parts(host::<u64>(self.sums.address()), threads) };
        Ok(!sums.iter().fold(0, |all, sum| all ^ sum))
    }
}

/// The kernel's `slices`, and then its `powers`.
fn tables() -> Vec<u64> {
    let times_x = |value: u64| (value >> 1) ^ ((value & 1) * POLYNOMIAL);
    let shifted = |value, bits| (0..bits).fold(value, |value, _| times_x(value));
    let square =
        |value: u64| (0..64).fold(0, |sum, bit| times_x(sum) ^ ((value >> bit & 1) * value));
    let slices = (0..SLICES as u64).map(|at| shifted(at % 256, 8 * (at / 256 + 1)));
    let powers = iter::successors(Some(shifted(1 << 63, 8)), |&power| Some(square(power)));
    slices.chain(powers.take(64)).collect()
}
