//! Lays the variables over a config as written, and finds which of them brought in a mistake.

use std::path::{Path, PathBuf};

use kvrack_backend::{Error, Result};
use serde_json::Value;

use super::{Config, schema, variables::Override};

/// A config as written, before any variable.
pub(super) struct Layers<'a> {
    pub(super) file: Option<&'a Path>,
    pub(super) written: Value,
    pub(super) base_dir: PathBuf,
}

impl Layers<'_> {
    pub(super) fn read(&self, overrides: &[Override]) -> Result<Config> {
        let merged = self.merge(overrides)?;
        schema::read(&merged, &self.base_dir).map_err(|error| self.blame(error, overrides))
    }

    fn merge(&self, overrides: &[Override]) -> Result<Value> {
        let mut value = self.written.clone();
        for each in overrides {
            each.apply(&mut value).map_err(|error| error.context(&each.variable))?;
        }
        Ok(value)
    }

    /// Names what brought the mistake in: the last layer without which it is not there.
    fn blame(&self, error: Error, overrides: &[Override]) -> Error {
        let mut applied = overrides;
        while let Some((last, earlier)) = applied.split_last() {
            let without = self.merge(earlier).and_then(|it| schema::read(&it, &self.base_dir));
            if without.err().as_ref() != Some(&error) {
                return error.context(&last.variable);
            }
            applied = earlier;
        }
        match self.file {
            Some(file) => error.context(file.display()),
            None => error.context("the default config"),
        }
    }
}
