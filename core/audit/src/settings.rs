//! What an audit is asked to do, and what it reports.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

/// The `audit` section of a tier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct AuditConfig {
    /// The file that lines are appended to.
    #[serde(serialize_with = "as_text")]
    pub path: PathBuf,
    /// The operations that get no lines, in lower case.
    pub exclude: Vec<String>,
    /// Whether each record is read and compared after its write.
    pub read_back: bool,
}

fn as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// The counts of a tier's audit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AuditStatus {
    /// Its file.
    pub path: String,
    /// Lines that it has written.
    pub lines: u64,
    /// Lines that the file was too slow for, or refused.
    pub lost_lines: u64,
    /// Times that the backend gave other bytes than it was given, and claimed success.
    pub wrong_chunks: u64,
}
