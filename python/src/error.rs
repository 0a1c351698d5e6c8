//! kvrack's errors as Python's exceptions.

use kvrack::ErrorKind;
use pyo3::{import_exception, prelude::*};

import_exception!(kvrack._errors, Error);
import_exception!(kvrack._errors, ConfigError);
import_exception!(kvrack._errors, InputError);
import_exception!(kvrack._errors, ClosedError);

pub(crate) trait OrRaise<T> {
    /// The error as a `kvrack.Error`, of the subclass for its kind.
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for kvrack::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| match error.kind() {
            ErrorKind::Config | ErrorKind::Incompatible => ConfigError::new_err(error.to_string()),
            ErrorKind::Input => InputError::new_err(error.to_string()),
            ErrorKind::Closed => ClosedError::new_err(error.to_string()),
            _ => Error::new_err(error.to_string()),
        })
    }
}

/// What to call an object of the wrong type in a message.
pub(crate) fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string())
}

/// Runs a call that may map, unmap or wait for one that does, without the GIL.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> kvrack::Result<T> + Send,
) -> PyResult<T> {
    py.detach(call).or_raise()
}
