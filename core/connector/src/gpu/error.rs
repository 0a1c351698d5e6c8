//! The errors of a device, as kvrack's.

use kvrack_backend::{Error, ErrorKind};
use kvrack_cuda::Cause;

pub(super) fn failed(ordinal: u32) -> impl Fn(kvrack_cuda::Error) -> Error {
    move |error| {
        let kind = match error.cause() {
            Cause::NoDriver => ErrorKind::Unsupported,
            Cause::Refused => ErrorKind::Input,
            Cause::Call(_) => ErrorKind::Io,
        };
        Error::new(kind, error.to_string()).context(format_args!("CUDA device {ordinal}"))
    }
}
