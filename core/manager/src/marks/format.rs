//! Marks as JSON, the same in a file of `state_dir` and in a store's own record.

use std::collections::BTreeMap;

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_chunk::{Generation, Stamp, Target};
use serde::{Deserialize, Serialize};

use super::{Fleet, Floor, Marks, fleet::Clear};

const VERSION: u64 = 2;

/// Version 1 has only the stamps.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    version: u64,
    all: Stamp,
    models: BTreeMap<u64, Stamp>,
    tenants: BTreeMap<u64, Stamp>,
    #[serde(default)]
    floors: Vec<(Target, Floor)>,
    #[serde(default)]
    generation: Generation,
    #[serde(default)]
    shared: BTreeMap<u64, Clear>,
}

impl Marks {
    pub(crate) fn to_json(&self) -> Result<Vec<u8>> {
        let mut saved = Saved {
            version: VERSION,
            floors: self.floors.clone().into_iter().collect(),
            generation: self.fleet.generation(),
            shared: self.fleet.clears().clone(),
            ..Saved::default()
        };
        for (&target, &stamp) in &self.stamps {
            match target {
                Target::All => saved.all = stamp,
                Target::Model(id) => _ = saved.models.insert(id, stamp),
                Target::Tenant(id) => _ = saved.tenants.insert(id, stamp),
            }
        }
        Ok(serde_json::to_vec(&saved).map_err(std::io::Error::from)?)
    }

    /// The error is `Incompatible` for a newer version, and otherwise `Damaged`.
    pub(crate) fn from_json(text: &[u8]) -> Result<Self> {
        let damaged = |error: serde_json::Error| Error::new(ErrorKind::Damaged, error.to_string());
        let json: serde_json::Value = serde_json::from_slice(text).map_err(damaged)?;
        if let Some(version) = json["version"].as_u64().filter(|version| *version > VERSION) {
            let message = format!("it has version {version}, which needs a newer kvrack");
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        let saved: Saved = serde_json::from_value(json).map_err(damaged)?;
        let mut marks = Self::of_fleet(Fleet::new(saved.generation, saved.shared));
        marks.floors.extend(saved.floors);
        marks.add(Target::All, saved.all);
        saved.models.into_iter().for_each(|(id, stamp)| marks.add(Target::Model(id), stamp));
        saved.tenants.into_iter().for_each(|(id, stamp)| marks.add(Target::Tenant(id), stamp));
        Ok(marks)
    }
}
