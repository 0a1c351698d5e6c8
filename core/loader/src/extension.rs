//! The further tables that an instance offers, and safe calls of their functions.
#![allow(unsafe_code)]

use kvrack_abi::{self as abi, Span};
use kvrack_backend::{Result, Segment};

use crate::{answer, backend::span, instance::Instance};

/// A table that lacks a function counts as not offered.
#[derive(Default)]
pub(crate) struct Extensions {
    segments: Option<abi::Segments>,
    pub(crate) takes_cuda: bool,
}

impl Extensions {
    pub(crate) fn of(instance: &Instance) -> Self {
        // SAFETY: each name stands for that table, whose function takes an open instance.
        unsafe {
            let segments = instance.extension::<abi::Segments>(abi::EXTENSION_SEGMENTS);
            let devices = instance.extension::<abi::Devices>(abi::EXTENSION_DEVICES);
            let takes = devices.and_then(|table| table.takes);
            Self {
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
