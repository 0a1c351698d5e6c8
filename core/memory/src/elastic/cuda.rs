//! Pages of a CUDA device's memory.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use kvrack_backend::{Error, ErrorKind, Location, Result};
use kvrack_cuda::{Cause, Device, VirtualMemory};
use kvrack_lock::Mutex;

use super::mapper::Mapper;

/// Maps a device's memory, in its primary context, by the driver's virtual memory calls.
///
/// A new page is zeroed. Unmapping first waits for all the work that the context has been given, so
/// it must not happen while a graph is captured. A kernel that touches an unmapped page ends the
/// context.
pub struct CudaMapper {
    ordinal: u32,
    memory: VirtualMemory,
    books: Mutex<Books>,
}

/// Lengths by start. Refusing any other range is what makes the mapper's methods safe to call.
#[derive(Default)]
struct Books {
    reserved: BTreeMap<usize, usize>,
    /// A page is not here during its own call, which runs outside the lock.
    mapped: BTreeMap<usize, usize>,
}

impl CudaMapper {
    /// Loads the driver if need be. Ordinals count the devices that this process can see.
    pub fn new(ordinal: u32) -> Result<Self> {
        let memory = Device::open(ordinal).and_then(VirtualMemory::new).map_err(failed(ordinal))?;
        Ok(Self { ordinal, memory, books: Mutex::default() })
    }
}

fn failed(ordinal: u32) -> impl Fn(kvrack_cuda::Error) -> Error {
    const OUT_OF_MEMORY: u32 = 2;
    move |error| {
        let kind = match error.cause() {
            Cause::Call(OUT_OF_MEMORY) => ErrorKind::Full,
            Cause::Call(_) => ErrorKind::Io,
            Cause::Refused => ErrorKind::Input,
            Cause::NoDriver => ErrorKind::Unsupported,
        };
        Error::new(kind, format!("CUDA device {ordinal}: {error}"))
    }
}

/// Removes the entry of exactly this range.
fn take(ranges: &mut BTreeMap<usize, usize>, address: usize, len: usize) -> Result<()> {
    if ranges.get(&address) != Some(&len) {
        return Err(foreign(address, len));
    }
    ranges.remove(&address);
    Ok(())
}

fn foreign(address: usize, len: usize) -> Error {
    Error::input(format!("the {len} bytes at {address:#x} are no range of this mapper"))
}

impl Mapper for CudaMapper {
    fn location(&self) -> Location {
        Location::Cuda(self.ordinal)
    }

    fn granularity(&self) -> usize {
        self.memory.granularity()
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        let address = self.memory.reserve(len).map_err(failed(self.ordinal))? as usize;
        self.books.lock().reserved.insert(address, len);
        Ok(address)
    }

    fn release(&self, address: usize, len: usize) -> Result<()> {
        let mut books = self.books.lock();
        take(&mut books.reserved, address, len)?;
        let left: Vec<_> =
            books.mapped.range(address..address + len).map(|(at, len)| (*at, *len)).collect();
        drop(books);
        let released = left.into_iter().try_for_each(|(at, len)| self.unmap(at, len));
        // SAFETY: it is one reservation of this mapper's, and nothing is mapped there any more.
        let release = |()| unsafe { self.memory.release(address as u64, len) };
        released.and_then(|()| release(()).map_err(failed(self.ordinal))).inspect_err(|_| {
            self.books.lock().reserved.insert(address, len);
        })
    }

    fn available(&self) -> Result<u64> {
        Ok(self.memory.available().map_err(failed(self.ordinal))? as u64)
    }

    fn map(&self, address: usize, len: usize) -> Result<()> {
        let books = self.books.lock();
        let around = books.reserved.range(..=address).next_back();
        if around.is_none_or(|(start, size)| (address - start).saturating_add(len) > *size) {
            return Err(foreign(address, len));
        }
        drop(books);
        // SAFETY: it is within a reservation of this mapper's.
        unsafe { self.memory.map(address as u64, len) }.map_err(failed(self.ordinal))?;
        self.books.lock().mapped.insert(address, len);
        Ok(())
    }

    fn unmap(&self, address: usize, len: usize) -> Result<()> {
        self.unmap_each(&[address], len)?.into_iter().collect()
    }

    fn unmap_each(&self, addresses: &[usize], len: usize) -> Result<Vec<Result<()>>> {
        self.memory.device().synchronize().map_err(failed(self.ordinal))?;
        let unmap = |&address: &usize| {
            take(&mut self.books.lock().mapped, address, len)?;
            // SAFETY: one `map` made it, and the queued work has ended. The mapper gives out
            // addresses, and never references.
            unsafe { self.memory.unmap(address as u64, len) }.map_err(|error| {
                self.books.lock().mapped.insert(address, len);
                failed(self.ordinal)(error)
            })
        };
        Ok(addresses.iter().map(unmap).collect())
    }
}
