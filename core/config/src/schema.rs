//! The keys of a config: from a tree of values to a [`Config`].

use std::path::Path;

use kvrack_backend::{Error, Options, Result};
use kvrack_memory::Numa;
use serde_json::Value;

use super::{
    Config, Encryption, ListenerConfig, PoolConfig, ServerConfig, http_address,
    limits::{self, MAX_TIERS},
    machine, tier,
};

const TIERS_EXAMPLE: &str = "write a list, such as [{type: cpu, capacity: 4GiB}]";

pub(super) fn read(value: &Value, base_dir: &Path) -> Result<Config> {
    limits::check(value)?;
    refuse_fused_keys(value)?;
    let mut keys = Options::new("", value, base_dir)?;
    let mut plugin_dirs = keys.paths("plugin_dirs")?;
    let state_dir = keys.path("state_dir")?;
    let server = keys.raw("server")?.unwrap_or(&Value::Null);
    let pool = keys.raw("pool")?.unwrap_or(&Value::Null);
    // With no value it does not count as absent, since that would turn encryption off.
    let mut written = value.as_object().into_iter().flat_map(|keys| keys.keys());
    let is_named = written.any(|key| key.trim().eq_ignore_ascii_case("encryption"));
    let encryption = keys.raw("encryption")?.or(is_named.then_some(&Value::Null));
    let tiers = keys.raw("tiers")?;
    let listeners = keys.raw("listeners")?;
    keys.finish()?;

    let tiers = match tiers {
        Some(Value::Array(tiers)) if tiers.len() > MAX_TIERS => {
            let problem = format!("{} are over the limit of {MAX_TIERS}; remove some", tiers.len());
            return Err(keys.error("tiers", problem));
        }
        Some(Value::Array(tiers)) if !tiers.is_empty() => tier::read_all(tiers, base_dir)?,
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
        encryption: Encryption::read(encryption, base_dir)?,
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
        staging: tier::positive_size(&mut keys, "staging")?.unwrap_or(machine::STAGING),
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

fn read_listeners(values: &[Value], base_dir: &Path) -> Result<Vec<ListenerConfig>> {
    let read = |(index, value)| {
        let mut keys = Options::new(&format!("listeners[{index}]"), value, base_dir)?;
        let (name, library) = (keys.text("type")?, keys.path("library")?);
        let options = keys.raw("options")?.cloned().unwrap_or(Value::Null);
        keys.finish()?;
        Ok(ListenerConfig { source: tier::source(&keys, name, library, "`type: NAME`")?, options })
    };
    values.iter().enumerate().map(read).collect()
}
