//! The folders of persistent tiers, and one that two of them name.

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
        for (path, folder) in of(plan) {
            let tier = &plan.settings.tier;
            if let Some(owner) = owners.insert(folder, tier) {
                return Err(Error::config(format!(
                    "tier {tier:?}: options.path: {path} is already a folder of tier {owner:?}; \
                     give each its own"
                )));
            }
        }
    }
    Ok(())
}

/// What a tier's `path` option names, as written and as it really lies.
pub(super) fn of(plan: &Plan) -> impl Iterator<Item = (&str, PathBuf)> {
    let option = plan.description.options.get("path").into_iter();
    let paths = option.flat_map(|it| it.as_array().map_or(slice::from_ref(it), Vec::as_slice));
    paths.filter_map(Value::as_str).map(|path| (path, real(&plan.settings.base_dir.join(path))))
}

/// `path` with the links followed in as much of it as exists.
fn real(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned()).components().collect()
}
