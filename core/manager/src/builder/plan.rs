//! What a checked config says of a tier.

use std::{path::PathBuf, sync::Arc, time::Duration};

use kvrack_backend::{Description, Factory, Settings};
use kvrack_config::{AuditConfig, Compression, Quotas, Share, WriteMode};
use kvrack_policy::MakePolicy;

/// Opening may have a large index to read, so it gets more time than a tier's other calls.
pub(super) const OPENING_TIME: Duration = Duration::from_secs(300);

/// A tier that is ready to be opened.
pub(super) struct Plan {
    pub(super) factory: Arc<dyn Factory>,
    /// The plugin, unless the backend is linked in.
    pub(super) library: Option<PathBuf>,
    pub(super) settings: Settings,
    pub(super) description: Description,
    /// `u64::MAX` for a shared tier.
    pub(super) capacity: u64,
    pub(super) policy: MakePolicy,
    pub(super) quotas: Option<Quotas>,
    pub(super) shares: Option<kvrack_index::Quotas>,
    pub(super) pin_limit: Option<Share>,
    pub(super) write: WriteMode,
    pub(super) write_budget: Option<u64>,
    pub(super) ttl: Option<Duration>,
    pub(super) lookup_timeout: Duration,
    pub(super) compression: Compression,
    pub(super) audit: Option<AuditConfig>,
}
