//! The size of a model's KV cache, from its `config.json`, as vLLM lays it out on an H100.

mod attention;
mod compressed;
mod config;
mod dtype;
mod layers;
mod recurrent;
mod size;

use std::path::Path;

use kvrack_backend::{Error, Result};

use self::{config::Config, layers::Kind};
pub(super) use self::{dtype::Dtype, size::Sizes};
use crate::cli::output;

/// The sizes over all layers and ranks. `path` is the config or its folder.
pub(super) fn sizes(path: &Path, dtype: Option<Dtype>) -> Result<Sizes> {
    let path = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    let sizes = Config::read(&path).and_then(|config| of_config(&config, dtype));
    sizes.map_err(|error: Error| error.context(format!("--model {}", path.display())))
}

fn of_config(config: &Config, dtype: Option<Dtype>) -> Result<Sizes> {
    config.refuse_unknown_layouts()?;
    let mut sizes = Sizes::default();
    if compressed::is_used(config) {
        compressed::add(config, dtype, &mut sizes)?;
    } else {
        let dtype = dtype.map_or_else(|| Dtype::of(config), Ok)?;
        for (layer, kind) in layers::kinds(config)?.into_iter().enumerate() {
            if matches!(kind, Kind::Recurrent | Kind::FullAndRecurrent) {
                sizes.add_state(recurrent::state_bytes(config, dtype)?);
            }
            attention::add(config, layer, kind, dtype, &mut sizes)?;
        }
    }
    let sizes = sizes.checked()?;
    if !config.is_checked() {
        output::note(
            "warning: this model_type has not been checked against vLLM, so the size is that of \
             ordinary attention",
        );
    }
    Ok(sizes)
}
