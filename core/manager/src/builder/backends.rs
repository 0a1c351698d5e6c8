//! The backends themselves, for tools that call them with no manager in between.

use std::sync::Arc;

use kvrack_backend::{Factory, Result, Settings};

use super::Builder;

impl Builder {
    /// The backends that are linked in.
    #[doc(hidden)]
    pub fn linked_backends(&self) -> &[Arc<dyn Factory>] {
        &self.factories
    }

    /// What each tier would be opened from. Whatever would stop a start is an error.
    #[doc(hidden)]
    pub fn tier_backends(&self) -> Result<Vec<(Arc<dyn Factory>, Settings)>> {
        let (plans, _) = self.plan().map_err(|error| self.blame(error))?;
        Ok(plans.into_iter().map(|plan| (plan.factory, plan.settings)).collect())
    }
}
