//! The host's memory, as a plugin is told of it.

use std::ptr::NonNull;

use kvrack_abi::{self as abi, Span};
use kvrack_backend::{Buffer, BufferMut, Location, Segment};

pub(crate) fn of_source(buffer: &Buffer) -> Span {
    span(buffer.span(), buffer.len(), buffer.location(), buffer.segment().as_ref())
}

pub(crate) fn of_target(buffer: &BufferMut) -> Span {
    span(buffer.span(), buffer.len(), buffer.location(), buffer.segment().as_ref())
}

pub(crate) fn of_segment(segment: &Segment) -> Span {
    span(segment.span(), segment.span().len(), segment.location(), Some(segment))
}

fn span(memory: NonNull<[u8]>, len: usize, location: Location, within: Option<&Segment>) -> Span {
    let (location, device) = match location {
        Location::Host => (abi::LOCATION_HOST, 0),
        Location::Cuda(device) => (abi::LOCATION_CUDA, device),
        // No plugin knows this code, so each refuses the memory.
        _ => (u32::MAX, 0),
    };
    let (segment, offset) = within.map_or((abi::NO_SEGMENT, 0), |segment| {
        (segment.id(), (memory.addr().get() - segment.span().addr().get()) as u64)
    });
    let (data, padded_len) = (memory.cast().as_ptr(), memory.len());
    Span { data, len, padded_len, location, device, segment, offset }
}
