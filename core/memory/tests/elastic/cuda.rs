//! The suite on a CUDA device: a GPU where there is one, and the stand-in driver elsewhere.

use std::sync::Arc;

use kvrack_memory::elastic::{CudaMapper, Mapper};
use kvrack_stand_in_cuda::{DeviceMemory, driver, is_mapped};

use crate::{host::Host, rig::Device};

struct Cuda {
    is_stand_in: bool,
}

impl Device for Cuda {
    /// The suite uses none of the stand-in's controls, so its tests need not take turns.
    fn open() -> Self {
        Self { is_stand_in: driver().stand_in().is_some() }
    }

    fn mapper(&self) -> Arc<dyn Mapper> {
        Arc::new(CudaMapper::new(0).unwrap())
    }

    fn write(&self, address: usize, bytes: &[u8]) {
        DeviceMemory::borrowed(0, address as u64, bytes.len()).write(0, bytes);
    }

    fn read(&self, address: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&DeviceMemory::borrowed(0, address as u64, bytes.len()).read());
    }

    fn resident(&self, address: usize, len: usize) -> usize {
        let page = self.mapper().granularity();
        let pages = (address..address + len).step_by(page);
        let mapped = pages.filter(|at| is_mapped(*at as u64)).count() * page;
        // The stand-in's memory is this process's RAM.
        if self.is_stand_in { mapped.max(Host.resident(address, len)) } else { mapped }
    }
}

suite!(Cuda);
