//! The services of a Compose file, with the files beside it that they name.

use std::path::{Path, PathBuf};

use kvrack_backend::Result;
use serde_json::Value;

use super::{
    container::{Container, items},
    plain,
    setting::note,
    variables,
};

pub(super) fn containers(document: &Value, file: &Path) -> Result<Vec<Container>> {
    let services = document["services"].as_object().into_iter().flatten();
    services.map(|(name, service)| container(name, service, file)).collect()
}

fn container(name: &str, service: &Value, file: &Path) -> Result<Container> {
    let origin = format!("{}: {name}", file.display());
    let folder = file.parent().filter(|_| !file.starts_with("/dev")).unwrap_or(Path::new(""));
    let mut container = Container::named(name.to_owned());
    if !service["extends"].is_null() {
        note(format_args!("{origin}: extends is not followed; import `docker compose config`"));
    }

    for entry in items(&service["env_file"]) {
        let path = folder.join(entry.as_str().or(entry["path"].as_str()).unwrap_or_default());
        if path.is_file() {
            let text = plain::read(&path)?;
            container.settings.extend(variables::find(&text, &path.display().to_string())?);
        } else if entry["required"] != false {
            note(format_args!("{origin}: its env_file {path:?} is not here, so it is not read"));
        }
    }
    // A variable with no value is passed on from the environment, which is read later.
    let environment = &service["environment"];
    for (name, value) in environment.as_object().into_iter().flatten().filter(|it| !it.1.is_null())
    {
        container.set(name, value.clone(), &origin);
    }
    for (name, value) in items(environment).iter().filter_map(|it| it.as_str()?.split_once('=')) {
        container.set(name.trim(), value.into(), &origin);
    }
    container.run([&service["entrypoint"], &service["command"]], &origin)?;

    if let Some(inside) = container.config_file()
        && let Some(outside) = mounted(service, Path::new(&inside)).map(|it| folder.join(it))
        && outside.is_file()
    {
        let settings = plain::settings(&plain::read(&outside)?, &outside.display().to_string())?;
        container.mount(settings);
    }
    Ok(container)
}

/// Where a path of the container lies on the host, if a volume brings it in.
fn mounted(service: &Value, inside: &Path) -> Option<PathBuf> {
    let places = items(&service["volumes"]).iter().filter_map(|volume| {
        let (source, target) = match volume.as_str() {
            Some(short) => short.split(':').next().zip(short.split(':').nth(1))?,
            None => (volume["source"].as_str()?, volume["target"].as_str()?),
        };
        let rest = inside.strip_prefix(target).ok()?;
        Some((target.len(), Path::new(source).iter().chain(rest).collect()))
    });
    places.max().map(|(_, path)| path)
}
