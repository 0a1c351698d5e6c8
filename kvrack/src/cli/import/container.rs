//! The settings of one container of a Compose file or a manifest, and the choice among several.

use std::collections::BTreeMap;

use kvrack_backend::{Error, Result};
use serde_json::Value;

use super::{
    flags, left_out,
    setting::{PREFIX, Setting},
    variables,
};

pub(super) struct Container {
    /// A service's name, or `workload/container`. A file that is no deployment has none.
    pub(super) name: Option<String>,
    /// Each overrides those before it.
    pub(super) settings: Vec<Setting>,
}

impl Container {
    pub(super) fn named(name: String) -> Self {
        Self { name: Some(name), settings: Vec::new() }
    }

    /// Adds a variable, if it is one of LMCache's.
    pub(super) fn set(&mut self, name: &str, value: Value, origin: &str) {
        if name.starts_with(PREFIX) {
            self.settings.push(Setting { name: name.into(), origin: origin.into(), value });
        }
    }

    /// Adds what a command sets. Each of its parts is a line for a shell, or a list of words.
    pub(super) fn run(&mut self, parts: [&Value; 2], origin: &str) -> Result<()> {
        let words = parts.into_iter().flat_map(items);
        let words = words.map(|word| word.as_str().map_or_else(|| word.to_string(), str::to_owned));
        let text = words.collect::<Vec<_>>().join("\n");
        self.settings.extend(variables::find(&text, &format!("{origin}: its command"))?);
        self.settings.extend(flags::find(&text, origin)?);
        Ok(())
    }

    /// The path that `LMCACHE_CONFIG_FILE` has inside the container.
    pub(super) fn config_file(&self) -> Option<String> {
        self.settings.iter().rfind(|it| it.key() == "config_file")?.text().ok()
    }

    /// Puts the settings of that file beneath the others.
    pub(super) fn mount(&mut self, file: Vec<Setting>) {
        self.settings.retain(|it| it.key() != "config_file");
        self.settings.splice(0..0, file);
    }
}

/// The items of a list. A single value counts as a list of one.
pub(super) fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        other => std::slice::from_ref(other),
    }
}

/// The settings of the plain files and of one container, in the order of the files.
pub(super) fn choose(containers: Vec<Container>, wanted: Option<&str>) -> Result<Vec<Setting>> {
    // A later Compose file adds to the service of the same name.
    let mut by_name = BTreeMap::<&str, BTreeMap<String, &Value>>::new();
    for Container { name, settings } in containers.iter().filter(|it| !it.settings.is_empty()) {
        if let Some(name) = name {
            by_name
                .entry(name)
                .or_default()
                .extend(settings.iter().map(|it| (it.key(), &it.value)));
        }
    }
    let listed = |by_name: &BTreeMap<&str, _>| Vec::from_iter(by_name.keys().copied()).join(", ");
    let has_storage = |settings: &BTreeMap<String, &Value>| {
        settings.keys().any(|key| key == "config_file" || left_out::is_storage(key))
    };
    if let Some(wanted) = wanted {
        let all = listed(&by_name);
        by_name.retain(|name, _| *name == wanted || name.split('/').any(|part| part == wanted));
        if by_name.is_empty() {
            let fix = if all.is_empty() { "leave it out".into() } else { format!("give {all}") };
            let problem = "none of that name has LMCache's settings";
            return Err(Error::config(format!("--container {wanted}: {problem}; {fix}")));
        }
    }
    if by_name.values().any(has_storage) {
        by_name.retain(|_, settings| has_storage(settings));
    }
    if by_name.values().any(|settings| Some(settings) != by_name.values().next()) {
        let names = listed(&by_name);
        let fix = "choose one with --container NAME";
        let problem = format!("the containers {names} have different settings for LMCache");
        return Err(Error::config(format!("{problem}; {fix}")));
    }
    let chosen = by_name.keys().next().map(|name| (*name).to_owned());
    let kept = containers.into_iter().filter(|it| it.name.is_none() || it.name == chosen);
    Ok(kept.flat_map(|it| it.settings).collect())
}
