//! Loads a config: lays the variables over what is written, and finds which brought in a mistake.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, Result};
use serde_json::Value;

use super::{
    Config, file,
    machine::{self, working_dir},
    schema,
    variables::{Override, Variables},
};

impl Config {
    /// Reads `file` and applies this process's `KVRACK_*` variables.
    ///
    /// With no file it reads the one that `KVRACK_CONFIG` names, or else starts from a `cpu` and a
    /// `disk` tier that fit this machine. It creates nothing.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        Self::load_with(file, env::vars_os())
    }

    /// Like [`load`](Self::load), with `KVRACK_*` variables of the caller's choosing.
    pub fn load_with(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self> {
        let variables = Variables::new(variables)?;
        let file = file.map(Path::to_owned).or(variables.config);
        let (written, base_dir) = match &file {
            Some(path) => file::read(path).map_err(|error| error.context(path.display()))?,
            None => (machine::default_config(), working_dir()?),
        };
        let layers = Layers { file: file.as_deref(), written, base_dir };
        let mut config = layers.read(&variables.overrides)?;
        config.plugin_dirs.splice(0..0, variables.plugin_dirs);
        config.variables = variables.overrides.into_iter().map(|it| it.variable).collect();
        config.file = file;
        Ok(config)
    }

    /// Reads a config that is already in memory. No `KVRACK_*` variable applies.
    ///
    /// ```
    /// # fn main() -> kvrack_backend::Result<()> {
    /// # use kvrack_config::Config;
    /// let tiers = serde_json::json!([{"type": "cpu", "capacity": "4GiB"}]);
    /// let server = serde_json::json!({"socket": "/run/kv.sock"});
    /// let config = Config::from_value(serde_json::json!({"tiers": tiers, "server": server}))?;
    /// assert_eq!(config.socket(), std::path::Path::new("/run/kv.sock"));
    /// # Ok(()) }
    /// ```
    pub fn from_value(value: Value) -> Result<Self> {
        schema::read(&value, &working_dir()?)
    }
}

/// A config as written, before any variable.
struct Layers<'a> {
    file: Option<&'a Path>,
    written: Value,
    base_dir: PathBuf,
}

impl Layers<'_> {
    fn read(&self, overrides: &[Override]) -> Result<Config> {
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
