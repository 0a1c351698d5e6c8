//! Notices a backend whose cursors go in a circle, by Brent's method, which keeps only one of them.

use kvrack_backend::{Cursor, Error, ErrorKind, Result};

/// The cursors of one scan or purge.
#[derive(Default)]
pub(super) struct Trail {
    mark: Option<Cursor>,
    steps: u64,
}

impl Trail {
    /// Fails within three times as many steps as there are different cursors.
    pub(super) fn visit(&mut self, cursor: &Cursor) -> Result<()> {
        if self.mark.as_ref() == Some(cursor) {
            let message =
                "the backend repeats a cursor, and would never end; report this to its author";
            return Err(Error::new(ErrorKind::Internal, message));
        }
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.mark = Some(cursor.clone());
        }
        Ok(())
    }
}
