//! What puts physical pages behind addresses.

use kvrack_backend::{Location, Result};

/// A device's virtual memory calls. One that fails must leave things as they were.
///
/// `map` and `unmap` are called for one page of the budget at a time, since CUDA can unmap only
/// what one call has mapped.
pub trait Mapper: Send + Sync + 'static {
    /// Where the addresses are valid.
    fn location(&self) -> Location;

    /// The bytes that every length and address is a multiple of.
    fn granularity(&self) -> usize;

    /// The start of `len` bytes of addresses with no memory behind them.
    fn reserve(&self, len: usize) -> Result<usize>;

    /// Gives up what one call of `reserve` gave, and any page in it that `unmap` failed on.
    fn release(&self, address: usize, len: usize) -> Result<()>;

    /// The bytes that the device could still map, whatever the budget allows.
    fn available(&self) -> Result<u64>;

    /// Puts memory at reserved addresses. It must not hold the bytes of an earlier user.
    fn map(&self, address: usize, len: usize) -> Result<()>;

    /// Gives the memory back to the system. The addresses stay reserved.
    fn unmap(&self, address: usize, len: usize) -> Result<()>;

    /// The outcome of `unmap` for each address, for a device that can share work among them. After
    /// an error of the whole, all are still mapped.
    fn unmap_each(&self, addresses: &[usize], len: usize) -> Result<Vec<Result<()>>> {
        Ok(addresses.iter().map(|address| self.unmap(*address, len)).collect())
    }
}
