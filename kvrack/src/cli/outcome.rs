//! How a command ends: its errors, and its exit status.

use kvrack_backend::{Error, ErrorKind, Result};

use super::output;

const SUCCESS: u8 = 0;
pub(super) const FAILURE: u8 = 1;
pub(super) const MISTAKE: u8 = 2;

pub(super) fn exit_status(result: Result<()>) -> u8 {
    let Err(error) = result else { return SUCCESS };
    output::note(format_args!("error: {error}"));
    match error.kind() {
        ErrorKind::Config | ErrorKind::Input | ErrorKind::Incompatible => MISTAKE,
        _ => FAILURE,
    }
}

/// The first error, which decides the exit status. The others are printed, so that none is lost.
pub(super) fn gravest(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let mut errors = results.into_iter().filter_map(Result::err);
    let first = errors.next();
    errors.for_each(|error| output::note(format_args!("error: {error}")));
    first.map_or(Ok(()), Err)
}

/// A run that found bad data.
pub(super) fn damaged(message: String) -> Error {
    Error::new(ErrorKind::Damaged, message)
}
