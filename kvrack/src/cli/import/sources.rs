//! Gathers LMCache's settings from files and the environment, each over those before it.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, Result};
use serde_json::Value;

use super::{
    files, left_out,
    plain::{self, entries},
    setting::{ELSEWHERE, FLAG_PREFIX, PREFIX, Setting, Settings},
    yaml,
};

/// These are true by default, and LMCache takes one with no value for false.
const TRUE_BY_DEFAULT: [&str; 2] = ["local_cpu", "use_gds"];
/// LMCache passes over a variable for one of these that has no value, and keeps the file's.
const NUMBERS: [&str; 3] = ["max_local_cpu_size", "max_local_disk_size", "blocking_timeout_secs"];

pub(super) fn read(files: &[PathBuf], container: Option<&str>) -> Result<Settings> {
    let mut written = files::read(files, container)?;
    written.extend(environment());
    // LMCache applies vLLM's flag last.
    written.sort_by_key(|setting| setting.name.starts_with(FLAG_PREFIX));
    if !written.iter().any(Setting::is_from_yaml) {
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
        let spellings =
            [key.clone(), PREFIX.to_owned() + &key.to_uppercase(), FLAG_PREFIX.to_owned() + &key];
        if left_out::is_storage(&key) && !spellings.contains(&setting.name) {
            setting.note(format_args!("counts as {key}, though LMCache ignores this spelling"));
        }
        if let Some(earlier) = settings.take(&key).filter(|it| it.value != setting.value) {
            let Setting { name, origin, .. } = earlier;
            setting.note(format_args!("overrides {name} ({origin})"));
        }
        settings.0.insert(key, setting);
    }
    drop_unknown_values(&mut settings)?;
    if let Some(extra) = settings.take("extra_config").filter(|extra| !extra.is_unset()) {
        settings.0.extend(read_extra(&extra)?.into_iter().map(|it| (it.key(), it)));
    }
    settings.0.retain(|key, it| !it.is_unset() || TRUE_BY_DEFAULT.contains(&key.as_str()));
    settings.take("config_file");
    Ok(settings)
}

/// Refuses to guess a value that shapes a tier. A password's is never needed.
fn drop_unknown_values(settings: &mut Settings) -> Result<()> {
    let problem = "its value is in a Secret, a field of the pod, or a ConfigMap that is not given";
    for (key, setting) in settings.0.iter_mut().filter(|(_, it)| it.value[ELSEWHERE] == true) {
        if left_out::is_storage(key) || key == "config_file" {
            let fix = "give that ConfigMap too, or set the variable for this command";
            return Err(setting.mistake(format_args!("{problem}; {fix}")));
        }
        setting.value = if key.ends_with("password") {
            "unknown".into()
        } else {
            setting.note(format_args!("not read: {problem}"));
            Value::Null
        };
    }
    Ok(())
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
    let Some(named) = named.filter(|it| !it.is_unset() && !it.value.is_object()) else {
        return Ok(Vec::new());
    };
    let text = named.text()?;
    let file = Path::new(named.literal(&text)?);
    if !file.exists() {
        let fix = "give a copy of it as the first argument";
        return Err(named.mistake(format_args!("there is no {file:?} here; {fix}")));
    }
    plain::settings(&plain::read(file)?, &text)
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
