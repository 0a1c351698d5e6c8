//! The containers of Kubernetes manifests, with the ConfigMaps that they name.

use std::{collections::BTreeMap, path::Path};

use kvrack_backend::Result;
use serde_json::{Map, Value, json};

use super::{
    container::{Container, items},
    plain,
    setting::{ELSEWHERE, PREFIX, note},
};

/// The data of each ConfigMap in all the files, by its name.
#[derive(Default)]
pub(super) struct ConfigMaps<'a>(BTreeMap<&'a str, &'a Map<String, Value>>);

impl<'a> ConfigMaps<'a> {
    pub(super) fn add(&mut self, documents: &'a [Value]) {
        for object in objects(documents).filter(|it| it["kind"] == "ConfigMap") {
            self.0.extend(object["data"].as_object().map(|data| (name_of(object), data)));
        }
    }

    fn get(&self, reference: &Value) -> Option<&'a Map<String, Value>> {
        self.0.get(reference["name"].as_str()?).copied()
    }
}

/// The containers of every pod, whichever kind of object has its template.
pub(super) fn containers(
    documents: &[Value],
    maps: &ConfigMaps,
    file: &str,
) -> Result<Vec<Container>> {
    let mut found = Vec::new();
    for object in objects(documents) {
        let mut pods = Vec::new();
        find_pods(&object["spec"], &mut pods);
        for (number, pod) in pods.iter().enumerate() {
            // A LeaderWorkerSet has two templates, whose containers may have one name.
            let suffix = if number == 0 { String::new() } else { format!("-{}", number + 1) };
            // A sidecar is an init container that keeps running.
            let sidecars = items(&pod["initContainers"]).iter();
            let sidecars = sidecars.filter(|it| it["restartPolicy"] == "Always");
            for spec in items(&pod["containers"]).iter().chain(sidecars) {
                let own_name = spec["name"].as_str().unwrap_or_default();
                let name = format!("{}/{own_name}{suffix}", name_of(object));
                found.push(container(name, spec, pod, maps, file)?);
            }
        }
    }
    Ok(found)
}

/// Each ConfigMap's variables and files, for when no container says which of them it uses.
pub(super) fn config_maps(documents: &[Value], file: &str) -> Result<Vec<Container>> {
    let mut found = Vec::new();
    for object in objects(documents).filter(|it| it["kind"] == "ConfigMap") {
        let mut variables = Container::named(name_of(object).to_owned());
        let mut files = BTreeMap::new();
        for (key, value) in object["data"].as_object().into_iter().flatten() {
            let name = format!("{}/{key}", name_of(object));
            variables.set(key, value.clone(), &format!("{file}: {}", name_of(object)));
            let text =
                value.as_str().filter(|it| !key.starts_with(PREFIX) && plain::has_storage(it));
            if let Some(text) = text {
                let settings = plain::settings(text, &format!("{file}: {name}"))?;
                files.insert(key.as_str(), Container { name: Some(name), settings });
            }
        }
        let named = variables.config_file().unwrap_or_default();
        if let Some(own) = files.remove(named.rsplit('/').next().unwrap_or_default()) {
            variables.mount(own.settings);
        }
        found.extend(files.into_values().chain([variables]));
    }
    Ok(found)
}

fn container(
    name: String,
    spec: &Value,
    pod: &Value,
    maps: &ConfigMaps,
    file: &str,
) -> Result<Container> {
    let origin = format!("{file}: {name}");
    let mut container = Container::named(name);
    for source in items(&spec["envFrom"]) {
        let prefix = source["prefix"].as_str().unwrap_or_default();
        let data = maps.get(&source["configMapRef"]);
        for (key, value) in data.into_iter().flatten() {
            container.set(&format!("{prefix}{key}"), value.clone(), &origin);
        }
        if data.is_none() {
            let names = ["configMapRef", "secretRef"].map(|it| source[it]["name"].as_str());
            let name = names.into_iter().flatten().next().unwrap_or_default();
            let why = "it is a Secret, or a ConfigMap that is not among the files";
            note(format_args!("{origin}: the variables of {name:?} are not read: {why}"));
        }
    }
    for variable in items(&spec["env"]) {
        let reference = &variable["valueFrom"]["configMapKeyRef"];
        let value = match maps.get(reference).and_then(|it| it.get(reference["key"].as_str()?)) {
            Some(value) => value.clone(),
            None if variable["valueFrom"].is_null() => variable["value"].clone(),
            None => json!({ELSEWHERE: true}),
        };
        container.set(variable["name"].as_str().unwrap_or_default(), value, &origin);
    }
    container.run([&spec["command"], &spec["args"]], &origin)?;

    if let Some(path) = container.config_file()
        && let Some(text) = mounted(Path::new(&path), spec, pod, maps)
    {
        container.mount(plain::settings(text, &format!("{origin}: {path}"))?);
    }
    Ok(container)
}

/// The text of the file at `path` in a container, if a ConfigMap has it.
fn mounted<'a>(path: &Path, spec: &Value, pod: &Value, maps: &ConfigMaps<'a>) -> Option<&'a str> {
    items(&spec["volumeMounts"]).iter().find_map(|mount| {
        let rest = path.strip_prefix(mount["mountPath"].as_str()?).ok()?;
        let in_volume = Path::new(mount["subPath"].as_str().unwrap_or_default()).join(rest);
        let volume = items(&pod["volumes"]).iter().find(|it| it["name"] == mount["name"])?;
        let mut renamed = items(&volume["configMap"]["items"]).iter();
        let key = match renamed
            .find(|it| it["path"].as_str().is_some_and(|it| in_volume == Path::new(it)))
        {
            Some(item) => item["key"].as_str()?,
            None => in_volume.file_name()?.to_str()?,
        };
        maps.get(&volume["configMap"])?.get(key)?.as_str()
    })
}

/// The objects of a file. `kubectl get` wraps several in a list.
fn objects(documents: &[Value]) -> impl Iterator<Item = &Value> {
    documents.iter().flat_map(|it| items(it.get("items").unwrap_or(it)))
}

fn find_pods<'a>(value: &'a Value, pods: &mut Vec<&'a Value>) {
    match value {
        Value::Object(_) if value["containers"].is_array() => pods.push(value),
        Value::Object(fields) => fields.values().for_each(|it| find_pods(it, pods)),
        Value::Array(items) => items.iter().for_each(|it| find_pods(it, pods)),
        _ => {}
    }
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}
