//! The lines of one call, from its start to its end.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use kvrack_backend::{ErrorKind, Result};
use tokio::time::Instant;

use super::{
    Audit,
    line::{Item, Line, Operation, Outcome},
};

/// Its lines are queued when it is dropped, so a call that panics is logged too.
pub struct Call {
    audit: Arc<Audit>,
    operation: Operation,
    time: SystemTime,
    start: Instant,
    latency: Option<Duration>,
    pub(super) items: Vec<Item>,
}

impl Call {
    pub(super) fn begin(
        audit: &Arc<Audit>,
        operation: Operation,
        items: impl IntoIterator<Item = Item>,
    ) -> Self {
        // A read that is left out still gets a line if its bytes are wrong.
        let is_wanted = audit.logs(operation)
            || matches!(operation, Operation::Get | Operation::Borrow | Operation::ReadBack);
        let items = if is_wanted { items.into_iter().collect() } else { Vec::new() };
        let (time, start) = (SystemTime::now(), Instant::now());
        Self { audit: audit.clone(), operation, time, start, latency: None, items }
    }

    /// Stops the clock, and takes each item's outcome. `note` fills in those that succeeded.
    pub(super) fn end<T>(&mut self, results: &[Result<T>], note: impl Fn(&mut Item, &T)) {
        self.latency = Some(self.start.elapsed());
        for (item, result) in self.items.iter_mut().zip(results) {
            item.outcome = Outcome::Ok;
            match result {
                Ok(answer) => note(item, answer),
                Err(error) => item.fail(Outcome::Error, error),
            }
        }
    }

    /// Takes the manager's verdict on each record that a get or a borrow has found.
    pub fn judge<T>(mut self, checked: &[Result<T>]) {
        for (item, verdict) in self.items.iter_mut().zip(checked) {
            match verdict.as_ref().err().filter(|_| item.outcome == Outcome::Ok) {
                Some(error) if error.kind() == ErrorKind::Damaged => self.audit.accuse(item, error),
                Some(error) => item.fail(Outcome::Error, error),
                None => {}
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let Self { time, operation, .. } = *self;
        if !self.audit.logs(operation) {
            self.items.retain(|item| item.outcome == Outcome::WrongBytes);
        }
        if self.items.is_empty() {
            return;
        }
        let latency = self.latency.unwrap_or_else(|| self.start.elapsed());
        self.audit.log.push(self.items.drain(..).map(|item| Line {
            time,
            operation,
            latency,
            item,
        }));
    }
}
