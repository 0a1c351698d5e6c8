//! Why a request failed, and whether another attempt can help.

use std::{env, error::Error as StdError, fmt, io, iter};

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

/// The store's codes for credentials that it does not accept.
pub(crate) const WRONG_CREDENTIALS: [&str; 6] = [
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
];

const PROXY_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];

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
    /// The bucket was deleted.
    NoBucket,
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

    pub(crate) fn is_missing_bucket(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if code == "NoSuchBucket")
    }

    /// Whether other credentials might succeed. An expired token is a 400, with no code for a HEAD.
    pub(crate) fn may_be_stale_credentials(&self) -> bool {
        match self {
            Self::Refused { status: 400, code, .. } => {
                code.is_empty() || WRONG_CREDENTIALS.contains(&code.as_str())
            }
            Self::Refused { status, .. } => matches!(status, 401 | 403),
            _ => matches!(self, Self::NoCredentials(_) | Self::ProviderDown(_)),
        }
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
            Self::Unreachable(cause) => {
                write!(f, "cannot reach the store: {cause}")?;
                // Only the name is shown, since the value can hold a password.
                let is_set = |name: &&str| env::var_os(name).is_some_and(|it| !it.is_empty());
                PROXY_VARIABLES.into_iter().find(is_set).map_or(Ok(()), |name| {
                    write!(f, "; check the proxy in {name}, or list the store in NO_PROXY")
                })
            }
            Self::Broken(cause) => write!(f, "the store's answer is broken: {cause}"),
            Self::NoCredentials(cause) => write!(f, "there are no credentials: {cause}"),
            Self::ProviderDown(cause) => write!(f, "cannot get credentials: {cause}"),
            Self::NoBucket => f.write_str("the bucket does not exist any more; create it again"),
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
