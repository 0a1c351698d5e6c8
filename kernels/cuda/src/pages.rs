//! Device allocations that have been checked against their strides.

use std::ops::Range;

use kvrack_kernels::Strides;

use crate::{Cause, Device, Error, Result};

/// An engine's paged memory on one device. It holds only addresses.
#[derive(Debug)]
pub struct DevicePages {
    pub(crate) strides: Strides,
    /// One for each allocation. Each is followed by `strides.extent()` bytes of its own.
    pub(crate) starts: Vec<u64>,
}

impl DevicePages {
    /// Refuses allocations that are too few, too many, too short, overlap, or are somewhere else.
    pub fn new(
        device: &Device,
        strides: Strides,
        allocations: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<Self> {
        let spans = allocations.into_iter().map(|it| (it.start, it.end.saturating_sub(it.start)));
        let spans: Vec<_> = spans.map(|(start, len)| (start as usize, len as usize)).collect();
        strides.check_allocations(&spans)?;
        let starts: Vec<_> = spans.iter().map(|&(start, _)| start as u64).collect();
        // A kernel that strays takes the engine's whole context with it.
        let (ordinal, _bound) = (device.ordinal(), device.bind()?);
        for (index, &start) in starts.iter().enumerate() {
            for address in [start, start + (strides.extent() as u64 - 1)] {
                let place = match device.owner(address)? {
                    Some(owner) if owner == ordinal => continue,
                    Some(owner) => format!("on device {owner}"),
                    None => "no device memory".to_owned(),
                };
                let message = format!(
                    "{address:#x}, in allocation {index}, is {place}; give memory of device {ordinal}"
                );
                return Err(Error::new(Cause::Refused, message));
            }
        }
        Ok(Self { strides, starts })
    }
}
