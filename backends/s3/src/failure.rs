//! Why a request failed, and whether another attempt can help.

use std::{error::Error as StdError, fmt, io, iter};

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::{
    error::{ErrorMetadata, ProvideErrorMetadata, SdkError},
    primitives::ByteStreamError,
};
use kvrack_backend::{Error, ErrorKind};

/// Refusals by a token service that the SDK does not know to be final.
const REFUSED_IDENTITY: [&str; 6] = [
    "AccessDenied",
    "ExpiredToken",
    "InvalidClientTokenId",
    "InvalidParameterValue",
    "SignatureDoesNotMatch",
    "ValidationError",
];

#[derive(Debug)]
pub(crate) enum Failure {
    /// The store answered with an error. The status can be 200, and the code of a HEAD is empty.
    Refused { status: u16, code: String, message: String, region: Option<String> },
    /// No answer came.
    Unreachable(String),
    /// The answer ended early, stalled, or was not the one asked for.
    Broken(String),
    /// The standard chain has none, or a provider in it is set up wrongly.
    NoCredentials(String),
    /// A provider of credentials is down or out of reach.
    ProviderDown(String),
    /// The object is no record, or not the one expected.
    Damaged(String),
    /// The deadline passed.
    Late,
}

impl Failure {
    pub(crate) fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }

    pub(crate) fn is_absent(&self) -> bool {
        matches!(self, Self::Refused { status: 404, code, .. } if code != "NoSuchBucket")
    }

    /// How many attempts are worth making. The manager bypasses a store that is down, and the
    /// sooner the better; one that throttles needs time.
    pub(crate) fn attempts(&self) -> u32 {
        match self {
            Self::Refused { status: 501 | 505 | 507, .. } => 1,
            Self::Refused { status: 200 | 408 | 409 | 429 | 500.., .. } => 8,
            Self::Refused { code, .. } if code == "RequestTimeout" => 3,
            Self::Unreachable(_) | Self::ProviderDown(_) | Self::Broken(_) => 3,
            _ => 1,
        }
    }
}

impl<E: ProvideErrorMetadata + StdError + 'static> From<SdkError<E>> for Failure {
    fn from(error: SdkError<E>) -> Self {
        let providers = || causes(&error).filter_map(|it| it.downcast_ref::<CredentialsError>());
        // The rest of an error's body can repeat the request's credentials.
        let (code, message) = (error.code().unwrap_or_default(), error.message());
        match error.raw_response() {
            Some(raw) if !raw.status().is_success() || !code.is_empty() => Self::Refused {
                status: raw.status().as_u16(),
                code: code.to_owned(),
                message: message.unwrap_or_default().to_owned(),
                region: raw.headers().get("x-amz-bucket-region").map(str::to_owned),
            },
            Some(_) => Self::Broken(root_cause(&error)),
            None if providers().any(is_mistake) => Self::NoCredentials(root_cause(&error)),
            None if providers().next().is_some() => Self::ProviderDown(root_cause(&error)),
            None => Self::Unreachable(root_cause(&error)),
        }
    }
}

impl From<ByteStreamError> for Failure {
    fn from(error: ByteStreamError) -> Self {
        Self::Broken(root_cause(&error))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            Failure::Late => return Self::new(ErrorKind::Timeout, failure.to_string()),
            Failure::Damaged(_) => ErrorKind::Damaged,
            _ => ErrorKind::Io,
        };
        Self::new(kind, failure.to_string()).with_retryable(failure.attempts() > 1)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { status, code, message, .. } => {
                write!(f, "the store answered {status}")?;
                let mut details = [code, message].into_iter().filter(|text| !text.is_empty());
                details.try_for_each(|text| write!(f, ": {:.200}", text.trim_end_matches('.')))
            }
            Self::Unreachable(cause) => write!(f, "cannot reach the store: {cause}"),
            Self::Broken(cause) => write!(f, "the store's answer is broken: {cause}"),
            Self::NoCredentials(cause) => write!(f, "there are no credentials: {cause}"),
            Self::ProviderDown(cause) => write!(f, "cannot get credentials: {cause}"),
            Self::Damaged(problem) => f.write_str(problem),
            Self::Late => f.write_str("the store did not answer in time"),
        }
    }
}

/// Whether waiting will not heal it. A `ProviderError` can be either, and only its source tells.
fn is_mistake(error: &CredentialsError) -> bool {
    use CredentialsError::{CredentialsNotLoaded, InvalidConfiguration, NonRecoverable};
    // A connection's I/O error lies deeper than a token file's.
    let is_local = |source: Cause<'_>| {
        source.is::<io::Error>() || source.to_string().contains("external process")
    };
    let mut codes = causes(error).filter_map(|it| it.downcast_ref::<ErrorMetadata>()?.code());
    matches!(error, CredentialsNotLoaded(_) | InvalidConfiguration(_) | NonRecoverable(_))
        || error.source().is_some_and(is_local)
        || codes.any(|code| REFUSED_IDENTITY.contains(&code))
}

type Cause<'a> = &'a (dyn StdError + 'static);

fn causes(error: Cause<'_>) -> impl Iterator<Item = Cause<'_>> {
    iter::successors(Some(error), |error| (*error).source())
}

fn root_cause(error: Cause<'_>) -> String {
    causes(error).last().unwrap_or(error).to_string()
}
