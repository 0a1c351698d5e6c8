//! The one error type.

use std::{fmt, io};

/// How much of each end of a mistake's message is kept. The place is at one, and the fix at the other.
const END_BYTES: usize = 1024;
const CUT: &str = " [...] ";

/// A result whose error is kvrack's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A mistake in the config, or a place that it names cannot be used.
    Config,
    /// A mistake in the arguments of a call, or an argument past a limit.
    Input,
    /// A plugin or a store of a version that this kvrack does not know.
    Incompatible,
    /// The backend cannot do this at all.
    Unsupported,
    /// There is no room. Removing records can help.
    Full,
    /// This record is not what was stored. The backend as a whole may be well.
    Damaged,
    /// The deadline passed.
    Timeout,
    /// The device or the service failed.
    Io,
    /// Used after it was closed.
    Closed,
    /// A bug, such as a panic in a plugin.
    Internal,
}

/// What failed, on what, and what to do about it.
///
/// ```
/// use kvrack_backend::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Config, "/data is read-only; choose a writable folder")
///     .context("options.path")
///     .context("tier \"nvme\"");
/// assert!(error.to_string().starts_with("tier \"nvme\": options.path: /data is read-only"));
/// assert!(!error.is_retryable());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    retryable: bool,
    message: String,
}

impl Error {
    /// An error that is retryable if it is [`Full`](ErrorKind::Full),
    /// [`Timeout`](ErrorKind::Timeout) or [`Io`](ErrorKind::Io).
    ///
    /// A [`Config`](ErrorKind::Config) or [`Input`](ErrorKind::Input) message may quote a value of
    /// any length: past 2 KiB its middle is left out.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let retryable = matches!(kind, ErrorKind::Full | ErrorKind::Timeout | ErrorKind::Io);
        Self { kind, retryable, message: message.into() }.shortened()
    }

    /// A mistake in the config.
    pub fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// A mistake in the arguments of a call.
    pub fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    /// Puts the thing or the operation that failed in front of the message.
    #[must_use]
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        self.message = format!("{what}: {}", self.message);
        self.shortened()
    }

    /// Overrides whether a retry can help.
    #[must_use]
    pub fn with_retryable(mut self, retryable: bool) -> Self {
        self.retryable = retryable;
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.retryable
    }

    /// The text that it shows as.
    #[doc(hidden)]
    pub fn message(&self) -> &str {
        &self.message
    }

    fn shortened(mut self) -> Self {
        let (message, is_mistake) =
            (&self.message, matches!(self.kind, ErrorKind::Config | ErrorKind::Input));
        if is_mistake && message.len() > 2 * END_BYTES + CUT.len() {
            let head = &message[..message.floor_char_boundary(END_BYTES)];
            let tail = &message[message.ceil_char_boundary(message.len() - END_BYTES)..];
            self.message = [head, CUT, tail].concat();
        }
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::StorageFull
            | io::ErrorKind::QuotaExceeded
            | io::ErrorKind::FileTooLarge => ErrorKind::Full,
            io::ErrorKind::TimedOut => ErrorKind::Timeout,
            io::ErrorKind::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Io,
        };
        Self::new(kind, error.to_string())
    }
}
