//! The stored format: an object's name, and the header in its metadata.

use std::collections::HashMap;

use aws_smithy_types::base64;
use kvrack_backend::{Header, Key};

pub(crate) type Metadata = HashMap<String, String>;

const FIELD: &str = "kvrack";
/// Also keeps the field from being empty, which some stores drop.
const TAG: &str = "v1:";

/// Names of the form `{prefix}v1/{2 digits}/{64 digits}`.
pub(crate) struct Names {
    pub(crate) root: String,
}

impl Names {
    pub(crate) fn under(prefix: &str) -> Self {
        Self { root: format!("{prefix}v1/") }
    }

    /// S3 limits the rate for each prefix, and a key's first nine bytes are the same for a tenant.
    pub(crate) fn of(&self, key: &Key) -> String {
        format!("{}{:02x}/{key}", self.root, key.as_bytes()[9])
    }

    /// `None` for any name that [`of`](Self::of) does not give.
    pub(crate) fn key(&self, name: &str) -> Option<Key> {
        Key::from_hex(name.rsplit_once('/')?.1).filter(|key| self.of(key) == name)
    }
}

pub(crate) fn metadata(header: &Header) -> Metadata {
    [(FIELD.to_owned(), format!("{TAG}{}", base64::encode(header.as_bytes())))].into()
}

pub(crate) fn header(metadata: Option<&Metadata>) -> Option<Header> {
    Header::new(&base64::decode(metadata?.get(FIELD)?.strip_prefix(TAG)?).ok()?).ok()
}
