//! cuFile finds a buffer's device by the thread's current context.

use kvrack_backend::{Error, ErrorKind, Location, Result};
use kvrack_cuda::Device;

/// What must be current for memory at some location. Host memory needs no CUDA driver.
pub(crate) struct Context(Option<Device>);

impl Context {
    pub(crate) fn of(location: Location) -> Result<Self> {
        match location {
            Location::Host => Ok(Self(None)),
            Location::Cuda(ordinal) => Ok(Self(Some(Device::open(ordinal).map_err(failed)?))),
            other => {
                Err(Error::new(ErrorKind::Unsupported, format!("cuFile cannot reach {other:?}")))
            }
        }
    }

    pub(crate) fn within<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let _bound = self.0.as_ref().map(Device::bind).transpose().map_err(failed)?;
        Ok(work())
    }
}

fn failed(error: impl ToString) -> Error {
    Error::new(ErrorKind::Io, error.to_string())
}
