//! What a run found.

use std::fmt;

use serde::Serialize;

/// The outcome of every check. It shows as one line for each, and more for a failure.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
#[must_use = "a run fails only through its report"]
pub struct Report {
    /// The names of the checks that held.
    pub passed: Vec<&'static str>,
    /// The checks that did not.
    pub failed: Vec<Failure>,
    /// The checks that do not apply to this backend, or could not run.
    pub skipped: Vec<Skip>,
    /// Where a check did less than it can, and the backend's own notices.
    pub notes: Vec<String>,
}

/// A breach of the contract.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The check's name.
    pub check: &'static str,
    /// What the backend did.
    pub problem: String,
    /// The rule that this breaks, and what that would cost a user.
    pub meaning: &'static str,
}

/// A check that did not run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Skip {
    /// The check's name.
    pub check: &'static str,
    /// Why not.
    pub reason: String,
}

impl Report {
    /// Whether no check failed.
    pub fn is_ok(&self) -> bool {
        self.failed.is_empty()
    }

    /// For tests.
    ///
    /// # Panics
    ///
    /// If a check failed, with the whole report as the message.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.is_ok(), "the backend breaks its contract:\n{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.passed {
            writeln!(f, "passed   {check}")?;
        }
        for Skip { check, reason } in &self.skipped {
            writeln!(f, "skipped  {check}: {reason}")?;
        }
        for note in &self.notes {
            writeln!(f, "note     {note}")?;
        }
        for Failure { check, problem, meaning } in &self.failed {
            writeln!(f, "FAILED   {check}: {problem}\n         {meaning}")?;
        }
        let (passed, failed, skipped) = (self.passed.len(), self.failed.len(), self.skipped.len());
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

/// Why a check did not pass.
pub(crate) enum Stop {
    Fail(String),
    Skip(String),
}

/// What a check, or a step of one, comes to.
pub(crate) type Outcome<T = ()> = Result<T, Stop>;

impl From<kvrack_backend::Error> for Stop {
    fn from(error: kvrack_backend::Error) -> Self {
        Self::Fail(format!("{error} ({:?})", error.kind()))
    }
}

/// Fails the check with a formatted problem, unless the condition holds.
macro_rules! require {
    ($holds:expr, $($problem:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::report::Stop::Fail(format!($($problem)+)));
        }
    };
}

pub(crate) use require;
