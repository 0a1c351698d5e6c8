//! A request body that reads from a buffer without holding it.
//!
//! The HTTP stack flushes a connection before it drops it, so a server that has stopped reading
//! would keep whatever it was handed. It gets copies of short frames, and the buffer is free as
//! soon as the call ends.

use std::{
    ops::Range,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use aws_sdk_s3::primitives::ByteStream;
use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use kvrack_backend::{Buffer, Error, ErrorKind, Result};

/// Small enough to stay in the CPU's cache on its way to the socket.
const FRAME: usize = 128 << 10;

struct Stretch {
    buffer: Weak<Buffer>,
    left: Range<usize>,
}

pub(crate) fn of(buffer: &Arc<Buffer>, range: Range<usize>) -> ByteStream {
    ByteStream::from_body_1_x(Stretch { buffer: Arc::downgrade(buffer), left: range })
}

impl Stretch {
    fn next_frame(&mut self) -> Result<Frame<Bytes>> {
        let abandoned = || Error::new(ErrorKind::Closed, "the upload was abandoned");
        let buffer = self.buffer.upgrade().ok_or_else(abandoned)?;
        let end = self.left.end.min(self.left.start + FRAME);
        let frame = Bytes::copy_from_slice(&buffer.bytes()?[self.left.start..end]);
        self.left.start = end;
        Ok(Frame::data(frame))
    }
}

impl Body for Stretch {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        Poll::Ready((!self.left.is_empty()).then(|| self.next_frame()))
    }

    /// Without it, the SDK takes the wait for the answer for a stalled upload.
    fn is_end_stream(&self) -> bool {
        self.left.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left.len() as u64)
    }
}
