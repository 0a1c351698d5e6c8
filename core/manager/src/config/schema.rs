//! The keys of a config: from a tree of values to a [`Config`].

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use kvrack_backend::{Error, Options, Result, Settings};
use kvrack_memory::Numa;
use serde_json::Value;

use super::{
    Config, ListenerConfig, PoolConfig, Quotas, ServerConfig, Source, TierConfig, WriteMode, audit,
    http_address,
    limits::{self, MAX_TIERS},
    machine,
};

pub(super) const STAGING: u64 = 256 << 20;
const MAX_LOOKUP_TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_NAME_CHARS: usize = 64;
const TIERS_EXAMPLE: &str = "write a list, such as [{type: cpu, capacity: 4GiB}]";

pub(super) fn read(value: &Value, base_dir: &Path) -> Result<Config> {
    limits::check(value)?;
    refuse_fused_keys(value)?;
    let mut keys = Options::new("", value, base_dir)?;
    let mut plugin_dirs = keys.paths("plugin_dirs")?;
    let state_dir = keys.path("state_dir")?;
    let server = keys.raw("server")?.unwrap_or(&Value::Null);
    let pool = keys.raw("pool")?.unwrap_or(&Value::Null);
    let tiers = keys.raw("tiers")?;
    let listeners = keys.raw("listeners")?;
    keys.finish()?;

    let tiers = match tiers {
        Some(Value::Array(tiers)) if tiers.len() > MAX_TIERS => {
            let problem = format!("{} are over the limit of {MAX_TIERS}; remove some", tiers.len());
            return Err(keys.error("tiers", problem));
        }
        Some(Value::Array(tiers)) if !tiers.is_empty() => read_tiers(tiers, base_dir)?,
        Some(Value::Array(_)) | None => {
            return Err(keys.error("tiers", format!("there are none; {TIERS_EXAMPLE}")));
        }
        Some(_) => return Err(keys.error("tiers", format!("is not a list; {TIERS_EXAMPLE}"))),
    };
    let listeners = match listeners.map(Value::as_array) {
        None => Vec::new(),
        Some(Some(list)) if list.len() <= MAX_TIERS => read_listeners(list, base_dir)?,
        Some(_) => {
            let problem = format!("write a list of up to {MAX_TIERS}, such as [{{library: FILE}}]");
            return Err(keys.error("listeners", problem));
        }
    };
    let state_dir = state_dir
        .or_else(machine::state_dir)
        .ok_or_else(|| keys.error("state_dir", "there is no home folder to default to; set it"))?;
    plugin_dirs.extend(machine::command_dir());
    Ok(Config {
        file: None,
        variables: Vec::new(),
        base_dir: base_dir.to_owned(),
        plugin_dirs,
        state_dir,
        server: read_server(server, base_dir)?,
        pool: read_pool(pool, base_dir)?,
        tiers,
        listeners,
    })
}

/// YAML reads `{token:abc}` as one key with no value. Calling it unknown would print the value.
fn refuse_fused_keys(value: &Value) -> Result<()> {
    match value {
        Value::Array(items) => items.iter().try_for_each(refuse_fused_keys),
        Value::Object(map) => {
            map.iter().try_for_each(|(key, item)| match key.split_once([':', '=', ' ']) {
                Some((key, _)) if item.is_null() => {
                    let key = key.escape_debug();
                    Err(Error::config(format!("{key}: write `{key}: value`, with colon and space")))
                }
                _ => refuse_fused_keys(item),
            })
        }
        _ => Ok(()),
    }
}

fn read_server(value: &Value, base_dir: &Path) -> Result<ServerConfig> {
    let mut keys = Options::new("server", value, base_dir)?;
    let socket = keys.path("socket")?.unwrap_or_else(machine::default_socket);
    let (socket_group, record) = (keys.text("socket_group")?, keys.path("record")?);
    let http = keys.text("http")?.map_or(Ok(None), |text| http_address(&text));
    let http = http.map_err(|error| keys.error("http", error))?;
    keys.finish()?;
    Ok(ServerConfig { socket, socket_group, record, http })
}

fn read_pool(value: &Value, base_dir: &Path) -> Result<PoolConfig> {
    let mut keys = Options::new("pool", value, base_dir)?;
    let hugepages = [("auto", None), ("true", Some(true)), ("false", Some(false))];
    let pool = PoolConfig {
        staging: positive_size(&mut keys, "staging")?.unwrap_or(STAGING),
        preallocate: keys.bool("preallocate", false)?,
        hugepages: keys.choice("hugepages", &hugepages)?,
        numa: read_numa(&mut keys)?,
    };
    keys.finish()?;
    Ok(pool)
}

fn read_numa(keys: &mut Options) -> Result<Numa> {
    let Some(text) = keys.text("numa")? else { return Ok(Numa::Auto) };
    match text.to_lowercase().as_str() {
        "auto" | "true" | "yes" | "y" | "on" => Ok(Numa::Auto),
        "off" | "false" | "no" | "n" => Ok(Numa::Off),
        node => node.parse().map(Numa::Node).map_err(|_| {
            keys.error(
                "numa",
                format!("unknown value {text:?}; write auto, off or a node's number"),
            )
        }),
    }
}

fn positive_size(keys: &mut Options, key: &str) -> Result<Option<u64>> {
    match keys.size(key)? {
        Some(0) => Err(keys.error(key, "is zero; write a size such as 1GiB")),
        size => Ok(size),
    }
}

fn optional_duration(keys: &mut Options, key: &str) -> Result<Option<Duration>> {
    Ok(Some(keys.duration(key, Duration::MAX)?).filter(|time| *time != Duration::MAX))
}

fn read_tiers(values: &[Value], base_dir: &Path) -> Result<Vec<TierConfig>> {
    let mut tiers: Vec<TierConfig> = Vec::new();
    for (index, (value, name)) in values.iter().zip(tier_names(values)).enumerate() {
        let mut keys = Options::new(&format!("tiers[{index}]"), value, base_dir)?;
        let audit = keys.raw("audit")?.unwrap_or(&Value::Null);
        let audit = audit::read(&format!("tiers[{index}].audit"), audit, base_dir)?;
        let quotas = keys.raw("quotas")?.unwrap_or(&Value::Null);
        let quotas = Quotas::read(&format!("tiers[{index}].quotas"), quotas)?;
        let tier = TierConfig { audit, quotas, ..read_tier(&mut keys, name)? };
        if let Some(first) = tiers.iter().position(|other| same_name(&other.name, &tier.name)) {
            let problem = format!("{:?} also names tiers[{first}]; rename one", tier.name);
            return Err(keys.error("name", problem));
        }
        tiers.push(tier);
    }
    Ok(tiers)
}

fn read_tier(keys: &mut Options, name: String) -> Result<TierConfig> {
    let backend = keys.text("type")?;
    let library = keys.path("library")?;
    let is_named = keys.text("name")?.is_some();
    let capacity = positive_size(keys, "capacity")?;
    let eviction = keys.text("eviction")?.map(|name| name.to_lowercase());
    let timeout = keys.duration("timeout", Settings::TIMEOUT)?;
    let lookup_timeout = optional_duration(keys, "lookup_timeout")?;
    let modes = [WriteMode::Always, WriteMode::OnEvict, WriteMode::OnReuse];
    let write = keys.choice("write", &modes.map(|mode| (mode.name(), mode)))?;
    let ttl = optional_duration(keys, "ttl")?;
    let read_only = keys.bool("read_only", false)?;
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
        write,
        ttl,
        timeout,
        lookup_timeout,
        read_only,
        audit: None,
        quotas: None,
        options,
    })
}

fn read_listeners(values: &[Value], base_dir: &Path) -> Result<Vec<ListenerConfig>> {
    let read = |(index, value)| {
        let mut keys = Options::new(&format!("listeners[{index}]"), value, base_dir)?;
        let (name, library) = (keys.text("type")?, keys.path("library")?);
        let options = keys.raw("options")?.cloned().unwrap_or(Value::Null);
        keys.finish()?;
        Ok(ListenerConfig { source: source(&keys, name, library, "`type: NAME`")?, options })
    };
    values.iter().enumerate().map(read).collect()
}

fn source(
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
/// Variables need the names before the tiers are valid, so mistakes are left to [`read_tier`].
pub(super) fn tier_names(tiers: &[Value]) -> Vec<String> {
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
