//! Completes a call exactly once, and only when nothing can touch its buffers any more.
//!
//! The call's task and each of its buffers share one ticket, and the last to drop it completes
//! the call. So a buffer that went to another thread holds the call open, even after a panic.
#![allow(unsafe_code)]

use std::{
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use kvrack_abi::{self as abi, Host};
use kvrack_backend::{Error, ErrorKind, Location, Memory, Result};

use super::answer::{self, Answer};

pub(crate) struct Ticket {
    host: &'static Host,
    call: u64,
    answer: OnceLock<Result<Answer>>,
}

impl Ticket {
    pub(crate) fn new(host: &'static Host, call: u64) -> Arc<Self> {
        Arc::new(Self { host, call, answer: OnceLock::new() })
    }

    pub(crate) fn call(&self) -> u64 {
        self.call
    }

    /// Says what the call will be completed with. The first answer counts.
    pub(crate) fn answer(self: Arc<Self>, answer: Result<Answer>) {
        self.answer.get_or_init(|| answer);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let unanswered = || Err(Error::new(ErrorKind::Internal, "the plugin dropped the call"));
        answer::with_raw(self.answer.get_or_init(unanswered), |raw| {
            // SAFETY: the answer outlives the function, and no buffer of this call is left.
            unsafe { (self.host.complete)(self.call, raw) }
        });
    }
}

/// One span of a call. It has no placement, so that [`keep`](kvrack_backend::Buffer::keep) copies.
pub(crate) struct HostMemory {
    span: NonNull<[u8]>,
    len: usize,
    location: Location,
    _ticket: Arc<Ticket>,
}

impl HostMemory {
    /// # Safety
    ///
    /// `span` is one of the ticket's call, and no other handle is made of it.
    pub(crate) unsafe fn new(span: &abi::Span, ticket: &Arc<Ticket>) -> Result<Self> {
        let (memory, location) = locate(span)?;
        Ok(Self { span: memory, len: span.len, location, _ticket: ticket.clone() })
    }
}

/// The memory of a span, padding included.
pub(crate) fn locate(span: &abi::Span) -> Result<(NonNull<[u8]>, Location)> {
    let location = match span.location {
        abi::LOCATION_HOST => Location::Host,
        abi::LOCATION_CUDA => Location::Cuda(span.device),
        other => {
            let message = format!("the plugin does not know memory location {other}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    };
    let start = NonNull::new(span.data)
        .filter(|_| span.len <= span.padded_len)
        .ok_or_else(|| Error::input("a buffer is null, or shorter than its payload"))?;
    Ok((NonNull::slice_from_raw_parts(start, span.padded_len), location))
}

// SAFETY: the host lends the memory to any thread of the plugin.
unsafe impl Send for HostMemory {}
// SAFETY: its own methods never touch the bytes.
unsafe impl Sync for HostMemory {}

// SAFETY: the host leaves the span alone until the call is completed, which the ticket prevents.
unsafe impl Memory for HostMemory {
    fn span(&self) -> NonNull<[u8]> {
        self.span
    }

    fn payload_len(&self) -> usize {
        self.len
    }

    fn location(&self) -> Location {
        self.location
    }
}
