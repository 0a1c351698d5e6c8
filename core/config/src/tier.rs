//! The keys of a tier, and what it is called.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use kvrack_backend::{Error, Options, Result, Settings};
use serde_json::Value;

use super::{Compression, Quotas, Share, Source, TierConfig, WriteMode, audit, limits::MAX_TIERS};

/// What [`read`] asks for.
pub(super) const KEYS: &[&str] = &[
    "type",
    "library",
    "name",
    "capacity",
    "eviction",
    "quotas",
    "pin_limit",
    "write",
    "write_budget",
    "ttl",
    "timeout",
    "lookup_timeout",
    "read_only",
    "compression",
    "audit",
    "options",
];
const MAX_LOOKUP_TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_NAME_CHARS: usize = 64;

pub(super) fn positive_size(keys: &mut Options, key: &str) -> Result<Option<u64>> {
    match keys.size(key)? {
        Some(0) => Err(keys.error(key, "is zero; write a size such as 1GiB")),
        size => Ok(size),
    }
}

fn optional_duration(keys: &mut Options, key: &str) -> Result<Option<Duration>> {
    Ok(Some(keys.duration(key, Duration::MAX)?).filter(|time| *time != Duration::MAX))
}

pub(super) fn read_all(values: &[Value], base_dir: &Path) -> Result<Vec<TierConfig>> {
    let mut tiers: Vec<TierConfig> = Vec::new();
    for (index, (value, name)) in values.iter().zip(names(values)).enumerate() {
        let section = format!("tiers[{index}]");
        let tier = read(&section, value, base_dir, name)?;
        if let Some(first) = tiers.iter().position(|other| same_name(&other.name, &tier.name)) {
            let problem = format!("{:?} also names tiers[{first}]; rename one", tier.name);
            return Err(Error::config(format!("{section}.name: {problem}")));
        }
        tiers.push(tier);
    }
    Ok(tiers)
}

fn read(section: &str, value: &Value, base_dir: &Path, name: String) -> Result<TierConfig> {
    let keys = &mut Options::new(section, value, base_dir)?;
    let backend = keys.text("type")?;
    let library = keys.path("library")?;
    let is_named = keys.text("name")?.is_some();
    let capacity = positive_size(keys, "capacity")?;
    let eviction = keys.text("eviction")?.map(|name| name.to_lowercase());
    let timeout = keys.duration("timeout", Settings::TIMEOUT)?;
    let lookup_timeout = optional_duration(keys, "lookup_timeout")?;
    let modes = [WriteMode::Always, WriteMode::OnEvict, WriteMode::OnReuse];
    let write = keys.choice("write", &modes.map(|mode| (mode.name(), mode)))?;
    let write_budget = positive_size(keys, "write_budget")?;
    let ttl = optional_duration(keys, "ttl")?;
    let read_only = keys.bool("read_only", false)?;
    let methods = [("none", Compression::None), ("lossless", Compression::Lossless)];
    let compression = keys.choice("compression", &methods)?;
    let audit = keys.raw("audit")?.unwrap_or(&Value::Null);
    let quotas = keys.raw("quotas")?.unwrap_or(&Value::Null);
    let pin_limit = Share::read(keys, "pin_limit")?;
    let options = keys.raw("options")?.cloned().unwrap_or(Value::Null);
    keys.finish()?;

    let source = source(keys, backend, library, "`type: cpu`, say")?;
    let chars = name.chars().count();
    if is_named && (!(1..=MAX_NAME_CHARS).contains(&chars) || name.contains(char::is_control)) {
        let problem = format!("write 1 to {MAX_NAME_CHARS} characters, all of them printable");
        return Err(keys.error("name", problem));
    }
    if timeout.is_zero() {
        return Err(keys.error("timeout", "is zero; write a duration such as 10s"));
    }
    if ttl.is_some_and(|time| time.is_zero()) {
        return Err(keys.error("ttl", "is zero; write a duration such as 1h, or remove it"));
    }
    if lookup_timeout.is_some_and(|time| time.is_zero() || time > MAX_LOOKUP_TIMEOUT) {
        let problem =
            "write a duration up to 1500ms, since an engine gives up on a lookup after 2s";
        return Err(keys.error("lookup_timeout", problem));
    }
    if !(options.is_object() || options.is_null()) {
        return Err(keys.error("options", "expected keys with values, such as {path: /data}"));
    }
    Ok(TierConfig {
        name,
        source,
        capacity,
        eviction,
        pin_limit,
        write,
        write_budget,
        ttl,
        timeout,
        lookup_timeout,
        read_only,
        compression,
        audit: audit::read(&format!("{section}.audit"), audit, base_dir)?,
        quotas: Quotas::read(&format!("{section}.quotas"), quotas)?,
        options,
    })
}

pub(super) fn source(
    keys: &Options,
    name: Option<String>,
    library: Option<PathBuf>,
    example: &str,
) -> Result<Source> {
    match (name, library) {
        (Some(_), Some(_)) => Err(keys.error("library", "is given with type; keep one")),
        (None, Some(library)) => Ok(Source::Library(library)),
        (Some(name), None) if name.contains('/') || name.ends_with(".so") => {
            Err(keys.error("type", "is a path; name a plugin's file with `library`"))
        }
        (Some(name), None) if !name.chars().all(|c| c.is_ascii_graphic()) => {
            Err(keys.error("type", "is no backend's name; write one word, in ASCII"))
        }
        (Some(name), None) if !name.is_empty() => Ok(Source::Type(name.to_lowercase())),
        _ => Err(keys.error("type", format!("is missing; add {example}, or `library: FILE`"))),
    }
}

/// What each tier is called: its `name`, or else its backend's, numbered if that is taken.
///
/// Variables need the names before the tiers are valid, so mistakes are left to [`read`].
pub(super) fn names(tiers: &[Value]) -> Vec<String> {
    let text = |tier, key| Options::new("", tier, Path::new("")).ok()?.text(key).ok()?;
    let mut taken: Vec<String> = tiers.iter().filter_map(|tier| text(tier, "name")).collect();
    let name = |tier| {
        text(tier, "name").unwrap_or_else(|| {
            let library = || text(tier, "library").map(|path| plugin_name(&path));
            let base = text(tier, "type").or_else(library).unwrap_or_default().to_lowercase();
            let (mut name, mut number) = (base.clone(), 1);
            while taken.iter().any(|other| same_name(other, &name)) {
                number += 1;
                name = format!("{base}-{number}");
            }
            taken.push(name.clone());
            name
        })
    };
    tiers.iter().take(MAX_TIERS).map(name).collect()
}

/// `disk` for `libkvrack_disk.so`, and `acme` for `libacme.so.1`.
fn plugin_name(path: &str) -> String {
    let file = Path::new(path).file_prefix().unwrap_or_default().to_string_lossy();
    let short = file.strip_prefix("libkvrack_").or_else(|| file.strip_prefix("lib"));
    short.filter(|short| !short.is_empty()).unwrap_or(&file).to_owned()
}

fn same_name(one: &str, other: &str) -> bool {
    one.to_lowercase() == other.to_lowercase()
}
