//! The namespaces that have been used, by their fields.
//!
//! Records name a model only by an id. The catalog gives the name back, and lets a command make the
//! keys of a prompt as an engine would. It has no salt.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::Path,
    sync::Arc,
};

use kvrack_chunk::Owner;
use kvrack_lock::Mutex;
use tokio::runtime::Handle;

use crate::{marks::hash_of, state_files::StateFiles};

const MAX_NAMESPACES: usize = 256;
/// A namespace whose fields are longer together is left out.
pub const MAX_FIELDS_BYTES: usize = 256 << 10;

/// What [`Namespace::fields`](kvrack_chunk::Namespace::fields) gives.
pub type Fields = BTreeMap<String, String>;

pub(crate) struct Catalog {
    /// The latest used first.
    known: Mutex<Vec<Arc<Fields>>>,
    files: StateFiles,
    /// Whether any tier's chunks outlast the process. If none does, only a pin needs a file.
    is_persistent: bool,
    runtime: Handle,
}

impl Catalog {
    /// It blocks.
    pub(crate) fn open(state_dir: &Path, is_persistent: bool, runtime: Handle) -> Self {
        let files = StateFiles { folder: state_dir.join("namespaces") };
        let mut known = files.read_all(|text| serde_json::from_slice(text).ok().map(Arc::new));
        known.truncate(MAX_NAMESPACES);
        Self { known: known.into(), files, is_persistent, runtime }
    }

    pub(crate) fn all(&self) -> Vec<Arc<Fields>> {
        self.known.lock().clone()
    }

    /// The name of each model, by its id.
    pub(crate) fn model_names(&self) -> HashMap<u64, String> {
        let names = self.all().into_iter().filter_map(|fields| fields.get("model").cloned());
        names.map(|name| (Owner::model_id(name.as_bytes()), name)).collect()
    }

    /// A namespace is in use.
    pub(crate) fn note(&self, fields: &Fields) {
        if !fields.contains_key("model") {
            return;
        }
        let mut known = self.known.lock();
        if let Some(at) = known.iter().position(|other| **other == *fields) {
            return known[..=at].rotate_right(1);
        }
        if fields_bytes(fields) > MAX_FIELDS_BYTES {
            return;
        }
        let new = Arc::new(fields.clone());
        known.insert(0, new.clone());
        let old = (known.len() > MAX_NAMESPACES).then(|| take_least_needed(&mut known));
        drop(known);
        if self.is_persistent {
            let files = self.files.clone();
            self.runtime.spawn_blocking(move || {
                let saved = save(&files, &new)
                    .and_then(|()| old.map_or(Ok(()), |old| files.remove(&file_of(&old)?.0)));
                saved.inspect_err(|error| tracing::warn!("{}: {error}", files.folder.display()))
            });
        }
    }

    /// Saves the latest namespace of a model, so that its name outlasts a restart. It blocks.
    pub(crate) fn keep_name(&self, model: u64) -> io::Result<()> {
        let is_its = |fields: &Arc<Fields>| {
            fields.get("model").is_some_and(|name| Owner::model_id(name.as_bytes()) == model)
        };
        self.all().into_iter().find(is_its).map_or(Ok(()), |fields| save(&self.files, &fields))
    }
}

/// The length of all names and values.
pub fn fields_bytes(fields: &Fields) -> usize {
    fields.iter().map(|(name, value)| name.len() + value.len()).sum()
}

/// The oldest namespace of a model that has a newer one, or else the oldest. So an engine whose
/// weights change all the time does not push out the names of other models.
fn take_least_needed(known: &mut Vec<Arc<Fields>>) -> Arc<Fields> {
    let has_newer =
        |at: &usize| known[..*at].iter().any(|it| it.get("model") == known[*at].get("model"));
    let at = (0..known.len()).rfind(has_newer).unwrap_or(known.len() - 1);
    known.remove(at)
}

fn save(files: &StateFiles, fields: &Fields) -> io::Result<()> {
    let (name, text) = file_of(fields)?;
    files.write(&name, text.as_bytes())
}

/// The name of a namespace's file, and its text.
fn file_of(fields: &Fields) -> io::Result<(String, String)> {
    let text = serde_json::to_string(fields)?;
    Ok((format!("{}.json", hash_of(&text)), text))
}
