//! From settings to a backend.

use std::sync::Arc;

use kvrack_backend::{
    Backend, Capability, Description, Factory, Result, Settings, Storage, async_trait,
};

use crate::backend::CpuBackend;

/// The backend type `cpu`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuFactory;

#[async_trait]
impl Factory for CpuFactory {
    fn name(&self) -> &str {
        "cpu"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Resize]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Description::new(Storage::Pool, settings.options()?.finish()?))
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        self.describe(settings)?;
        Ok(Arc::new(CpuBackend::default()))
    }
}
