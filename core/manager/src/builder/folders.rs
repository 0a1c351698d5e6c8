//! Finds a folder that two tiers name, before either opens it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    slice,
};

use kvrack_backend::{Error, Result, Storage};
use serde_json::Value;

use super::plan::Plan;

/// A persistent backend owns what its `path` option names, so only the first tier would open.
pub(super) fn refuse_shared(plans: &[Plan]) -> Result<()> {
    let mut owners = BTreeMap::new();
    for plan in plans.iter().filter(|plan| plan.description.storage == Storage::Persistent) {
        let Some(paths) = plan.description.options.get("path") else { continue };
        let paths = paths.as_array().map_or(slice::from_ref(paths), Vec::as_slice);
        for path in paths.iter().filter_map(Value::as_str) {
            let tier = &plan.settings.tier;
            if let Some(owner) = owners.insert(real(&plan.settings.base_dir.join(path)), tier) {
                return Err(Error::config(format!(
                    "tier {tier:?}: options.path: {path} is already a folder of tier {owner:?}; \
                     give each its own"
                )));
            }
        }
    }
    Ok(())
}

/// `path` with the links followed in as much of it as exists.
fn real(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}
