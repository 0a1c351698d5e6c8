//! The further tables that an instance offers, and safe calls of their functions.
#![allow(unsafe_code)]

use std::time::Duration;

use kvrack_abi::{self as abi, Bytes, Span};
use kvrack_backend::{Cursor, Error, ErrorKind, KeyFilter, Purged, Result, Segment};

use crate::{answer, backend::span, instance::Instance};

/// A table that lacks a function counts as not offered.
#[derive(Default)]
pub(crate) struct Extensions {
    segments: Option<abi::Segments>,
    purge: Option<abi::Purge>,
    pub(crate) takes_cuda: bool,
    pub(crate) expiry: Option<Duration>,
}

impl Extensions {
    pub(crate) fn of(instance: &Instance) -> Self {
        // SAFETY: each name stands for that table, whose function takes an open instance.
        unsafe {
            let segments = instance.extension::<abi::Segments>(abi::EXTENSION_SEGMENTS);
            let devices = instance.extension::<abi::Devices>(abi::EXTENSION_DEVICES);
            let takes = devices.and_then(|table| table.takes);
            let expiry = instance.extension::<abi::Expiry>(abi::EXTENSION_EXPIRY);
            let lifetime = expiry.and_then(|table| Some(table.lifetime_ms?(instance.raw)));
            Self {
                purge: instance.extension(abi::EXTENSION_PURGE),
                expiry: lifetime.filter(|ms| *ms > 0).map(Duration::from_millis),
                segments: segments
                    .filter(|it| it.register_segment.is_some() && it.unregister_segment.is_some()),
                takes_cuda: takes.is_some_and(|takes| takes(instance.raw, abi::LOCATION_CUDA) != 0),
            }
        }
    }

    pub(crate) fn registers_segments(&self) -> bool {
        self.segments.is_some()
    }
}

impl Instance {
    /// Blocks.
    pub(crate) fn purge(&self, filter: KeyFilter, cursor: &Cursor) -> Result<Purged> {
        let Some(purge) = self.extensions.purge.and_then(|table| table.purge) else {
            let message = format!("the plugin does not offer {}", abi::EXTENSION_PURGE);
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let mut out = abi::Purged { count: 0, more: 0, cursor: Bytes::EMPTY };
        // SAFETY: the instance is open, and the results are copied before this thread's next call.
        unsafe {
            answer::status(purge(
                self.raw,
                filter.mask,
                filter.bits,
                Bytes::new(&cursor.0),
                &raw mut out,
            ))?;
            Ok(Purged { count: out.count, next: answer::cursor(out.cursor, out.more != 0)? })
        }
    }

    /// Blocks.
    pub(crate) fn register(&self, segment: Segment) -> Result<()> {
        let table = self.extensions.segments;
        let Some(register) = table.and_then(|it| it.register_segment) else { return Ok(()) };
        let (id, memory) = (segment.id(), segment.span());
        let whole = Span { segment: id, ..span(memory, memory.len(), segment.location(), None) };
        // SAFETY: the instance is open, and keeps the segment mapped from here on.
        unsafe { answer::status(register(self.raw, &raw const whole)) }?;
        self.segments.lock().insert(id, segment);
        Ok(())
    }

    /// Blocks. After a failure the segment stays mapped, since the plugin may still have it.
    pub(crate) fn unregister(&self, segment: u64) -> Result<()> {
        let table = self.extensions.segments;
        let Some(unregister) = table.and_then(|it| it.unregister_segment) else { return Ok(()) };
        // SAFETY: the instance is open.
        unsafe { answer::status(unregister(self.raw, segment)) }?;
        self.segments.lock().remove(&segment);
        Ok(())
    }
}
