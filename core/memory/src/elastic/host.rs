//! Pages of the host's RAM.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ffi::c_void, io};

use kvrack_backend::{Error, ErrorKind, Location, Result};
use kvrack_lock::RwLock;
use rustix::{
    io::Errno,
    mm::{self, Advice, MprotectFlags},
};

use super::{mapper::Mapper, reservation::Reservation};
use crate::ram;

/// Maps private memory, on transparent huge pages where the kernel has any.
///
/// A page is resident from `map` to `unmap`. Outside that it reads as zeros, so that printing a
/// tensor does no harm, and a write is a fault, so that no memory escapes the budget.
#[derive(Default)]
pub struct HostMapper {
    reservations: RwLock<BTreeMap<usize, Reservation>>,
}

impl HostMapper {
    /// One that has reserved nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses any range but its own, which is what makes the mapper's methods safe to call.
    fn with_span(
        &self,
        address: usize,
        len: usize,
        work: impl FnOnce(Span) -> rustix::io::Result<()>,
    ) -> Result<()> {
        let reservations = self.reservations.read();
        let found = reservations.range(..=address).next_back().filter(|(start, reservation)| {
            let is_inside = (address - **start).saturating_add(len) <= reservation.len();
            is_inside && !reservation.is_inherited()
        });
        let (_, reservation) = found.ok_or_else(|| not_reserved(address, len))?;
        let start = reservation.start().as_ptr().with_addr(address).cast();
        work(Span { start, len }).map_err(|errno| {
            let kind = if errno == Errno::NOMEM { ErrorKind::Full } else { ErrorKind::Io };
            Error::new(kind, io::Error::from(errno).to_string())
        })
    }
}

fn not_reserved(address: usize, len: usize) -> Error {
    Error::input(format!(
        "this mapper has not reserved {len} bytes at {address:#x} in this process"
    ))
}

impl Mapper for HostMapper {
    fn location(&self) -> Location {
        Location::Host
    }

    fn granularity(&self) -> usize {
        // SAFETY: it only reads a constant of the system.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        let reservation = Reservation::new(len)?;
        let span = Span { start: reservation.start().as_ptr().cast(), len };
        span.protect(MprotectFlags::READ).map_err(io::Error::from)?;
        // Hints, which a kernel may lack. A forked child would keep unmapped pages in RAM.
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontFork, Advice::LinuxDontDump] {
            let _ = span.advise(advice);
        }
        let address = span.start.expose_provenance();
        self.reservations.write().insert(address, reservation);
        Ok(address)
    }

    fn release(&self, address: usize, len: usize) -> Result<()> {
        let mut reservations = self.reservations.write();
        if reservations.get(&address).is_none_or(|reservation| reservation.len() != len) {
            return Err(not_reserved(address, len));
        }
        reservations.remove(&address);
        Ok(())
    }

    fn available(&self) -> Result<u64> {
        ram::available()
            .ok_or_else(|| Error::new(ErrorKind::Io, "/proc/meminfo has no MemAvailable"))
    }

    fn map(&self, address: usize, len: usize) -> Result<()> {
        self.with_span(address, len, |span| {
            span.protect(MprotectFlags::READ | MprotectFlags::WRITE)?;
            match span.advise(Advice::LinuxPopulateWrite) {
                // Before Linux 5.14 the pages come when they are first written.
                Ok(()) | Err(Errno::INVAL) => Ok(()),
                Err(errno) => span.discard().and(Err(errno)),
            }
        })
    }

    fn unmap(&self, address: usize, len: usize) -> Result<()> {
        self.with_span(address, len, |span| span.discard())
    }
}

/// A part of a live reservation.
struct Span {
    start: *mut c_void,
    len: usize,
}

impl Span {
    fn protect(&self, access: MprotectFlags) -> rustix::io::Result<()> {
        // SAFETY: the range is the mapper's, which gives out addresses and never references.
        unsafe { mm::mprotect(self.start, self.len, access) }
    }

    fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: as above.
        unsafe { mm::madvise(self.start, self.len, advice) }
    }

    fn discard(&self) -> rustix::io::Result<()> {
        self.protect(MprotectFlags::READ)?;
        self.advise(Advice::LinuxDontNeed).inspect_err(|_| {
            let _ = self.protect(MprotectFlags::READ | MprotectFlags::WRITE);
        })
    }
}
