//! Gathers LMCache's settings from files and the environment, each over those before it.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, Result};
use kvrack_manager::config::read_text;
use serde_json::Value;

use super::{
    left_out,
    setting::{PREFIX, Setting, Settings},
    variables, yaml,
};

/// These are true by default, and LMCache takes one with no value for false.
const TRUE_BY_DEFAULT: [&str; 2] = ["local_cpu", "use_gds"];
/// LMCache passes over a variable for one of these that has no value, and keeps the file's.
const NUMBERS: [&str; 3] = ["max_local_cpu_size", "max_local_disk_size", "blocking_timeout_secs"];

pub(super) fn read(files: &[PathBuf]) -> Result<Settings> {
    let mut written = Vec::new();
    for file in files {
        written.extend(read_file(if file == "-" { Path::new("/dev/stdin") } else { file })?);
    }
    written.extend(environment());
    if written.iter().all(Setting::is_variable) {
        written.splice(0..0, read_named_file(&written)?);
    }
    if written.is_empty() {
        return Err(Error::config(
            "no LMCACHE_* variable is set; give LMCache's YAML or .env file",
        ));
    }

    let mut settings = Settings(BTreeMap::new());
    for setting in written {
        let key = setting.key();
        if setting.is_variable() && setting.is_unset() && NUMBERS.contains(&key.as_str()) {
            continue;
        }
        let spellings = [key.clone(), PREFIX.to_owned() + &key.to_uppercase()];
        if left_out::is_storage(&key) && !spellings.contains(&setting.name) {
            setting.note(format_args!("counts as {key}, though LMCache ignores this spelling"));
        }
        if let Some(earlier) = settings.take(&key).filter(|it| it.value != setting.value) {
            let Setting { name, origin, .. } = earlier;
            setting.note(format_args!("overrides {name} ({origin})"));
        }
        settings.0.insert(key, setting);
    }
    if let Some(extra) = settings.take("extra_config").filter(|extra| !extra.is_unset()) {
        settings.0.extend(read_extra(&extra)?.into_iter().map(|it| (it.key(), it)));
    }
    settings.0.retain(|key, it| !it.is_unset() || TRUE_BY_DEFAULT.contains(&key.as_str()));
    settings.take("config_file");
    Ok(settings)
}

fn environment() -> impl Iterator<Item = Setting> {
    env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok().filter(|name| name.starts_with(PREFIX))?;
        let value = value.to_string_lossy().into();
        Some(Setting { name, origin: "the environment".to_owned(), value })
    })
}

/// The file that `LMCACHE_CONFIG_FILE` names, if any.
fn read_named_file(variables: &[Setting]) -> Result<Vec<Setting>> {
    let named = variables.iter().rfind(|setting| setting.key() == "config_file");
    let Some(named) = named.filter(|named| !named.is_unset()) else { return Ok(Vec::new()) };
    let text = named.text()?;
    let file = Path::new(named.literal(&text)?);
    if !file.exists() {
        let fix = "give a copy of it as the first argument";
        return Err(named.mistake(format_args!("there is no {file:?} here; {fix}")));
    }
    read_file(file)
}

fn read_file(file: &Path) -> Result<Vec<Setting>> {
    let origin = file.display().to_string();
    // Text pasted from a web page has no-break spaces.
    let text = read_text(file).map_err(|error| error.context(&origin))?.replace('\u{a0}', " ");
    let in_yaml = yaml::parse(&text).and_then(|value| entries(value, "", &origin));
    // A value in LMCache's own YAML may look like an assignment.
    let is_yaml = in_yaml.iter().flatten().any(|setting| left_out::is_storage(&setting.name));
    let mut found = if is_yaml { Vec::new() } else { variables::find(&text, &origin)? };
    if found.is_empty() {
        found = in_yaml.map_err(|error| error.context(&origin))?;
    }
    if !found.iter().any(|setting| left_out::is_lmcaches(&setting.key())) {
        let fix = "give a file with keys such as local_cpu at its top, or with LMCACHE_NAME=value";
        return Err(Error::config(format!("{origin}: has none of LMCache's settings; {fix}")));
    }
    Ok(found)
}

/// A variable holds the section as JSON, which is YAML too.
fn read_extra(extra: &Setting) -> Result<Vec<Setting>> {
    let value = match &extra.value {
        Value::String(_) => yaml::parse(&extra.text()?),
        other => Ok(other.clone()),
    };
    (value.and_then(|value| entries(value, "extra_config.", &extra.origin)))
        .map_err(|error| extra.mistake(error))
}

fn entries(value: Value, section: &str, origin: &str) -> Result<Vec<Setting>> {
    let map = match value {
        Value::Object(map) => map,
        Value::Null => return Ok(Vec::new()),
        _ => return Err(Error::config("expected keys with values; write `key: value`")),
    };
    let entry = |(key, value): (String, Value)| Setting {
        name: section.to_owned() + key.trim(),
        origin: origin.to_owned(),
        value,
    };
    Ok(map.into_iter().map(entry).collect())
}
