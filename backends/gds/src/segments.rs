//! Segments that are registered with cuFile.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ops::Range};

use kvrack_backend::{Error, ErrorKind, Location, Result, Segment};
use kvrack_lock::Mutex;

use crate::{context::Context, cufile::CuFile};

/// How many tiers use the registration at each address. cuFile refuses a second one.
static USERS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// One tier's share in a registration. Making it and dropping it both block.
pub(crate) struct Registration {
    cufile: CuFile,
    context: Context,
    pub(crate) segment: Segment,
}

impl Registration {
    pub(crate) fn new(cufile: CuFile, segment: Segment) -> Result<Self> {
        let context = Context::of(segment.location())?;
        let (base, len) = (base(&segment), segment.span().len());
        let mut users = USERS.lock();
        if !users.contains_key(&base) {
            // SAFETY: every user holds the segment, and the last deregisters before letting go.
            context.within(|| unsafe { cufile.register_memory(base, len) })?.map_err(|status| {
                Error::new(ErrorKind::Io, format!("registering {segment:?}: {status}"))
            })?;
        }
        *users.entry(base).or_default() += 1;
        Ok(Self { cufile, context, segment })
    }

    pub(crate) fn base(&self) -> usize {
        base(&self.segment)
    }

    pub(crate) fn holds(&self, location: Location, addresses: &Range<usize>) -> bool {
        location == self.segment.location()
            && self.base() <= addresses.start
            && addresses.end <= self.base() + self.segment.span().len()
    }
}

fn base(segment: &Segment) -> usize {
    segment.span().expose_provenance().get()
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (base, mut users) = (self.base(), USERS.lock());
        match users.get_mut(&base) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                users.remove(&base);
                // SAFETY: whoever runs a piece in it holds a registration, and this is the last.
                let _ = self.context.within(|| unsafe { self.cufile.deregister_memory(base) });
            }
        }
    }
}
