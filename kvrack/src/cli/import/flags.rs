//! LMCache's settings on a command line: vLLM's `--kv-transfer-config`, and `lmcache server`'s flags.

use kvrack_backend::{Error, Result};
use serde_json::{Value, json};

use super::setting::{FLAG_PREFIX, Setting};

/// The setting of this name holds the name of the LMCache connector that vLLM is given.
pub(super) const TRANSFER: &str = "--kv-transfer-config";
pub(super) const SERVER_RAM: &str = "--l1-size-gb";
/// The setting of this name holds a list, since the flag can be repeated.
pub(super) const ADAPTERS: &str = "--l2-adapter";
pub(super) const SERVER_CONNECTOR: &str = "LMCacheMPConnector";
/// The server's other flags that shape its storage and take a value.
const SERVER_VALUES: [&str; 6] = [
    "--chunk-size",
    "--eviction-policy",
    "--l2-store-policy",
    "--l1-manager",
    "--gds-l1-path",
    "--l1-devdax-path",
];

/// The settings in a script, or in a command's words with spaces between them.
pub(super) fn find(text: &str, origin: &str) -> Result<Vec<Setting>> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let text = lines.collect::<Vec<_>>().join("\n");
    let setting = |name: &str, value| Setting { name: name.into(), origin: origin.into(), value };
    let objects = |flag| -> Result<Vec<Value>> {
        let objects = values(&text, flag).map(object).collect::<Option<_>>();
        objects.ok_or_else(|| {
            setting(flag, Value::Null).mistake("is not a JSON object; write it out, in quotes")
        })
    };

    let mut found = Vec::new();
    for flag in [TRANSFER, "--kv_transfer_config"] {
        if text.contains(&format!("{flag}.")) {
            let fix = "write it as one JSON object";
            return Err(Error::config(format!("{origin}: {flag}: is given key by key; {fix}")));
        }
        found.extend(objects(flag)?.iter().flat_map(|config| of_transfer(config, origin)));
    }
    if values(&text, "--kv-offloading-backend").any(|it| word(it) == "lmcache") {
        found.push(setting(TRANSFER, json!(SERVER_CONNECTOR)));
    }
    let adapters = objects(ADAPTERS)?;
    if !adapters.is_empty() {
        found.push(setting(ADAPTERS, json!(adapters)));
    }
    // Other programs have a --chunk-size too.
    if [SERVER_RAM, ADAPTERS, "--l1-manager"].iter().any(|it| values(&text, it).next().is_some()) {
        for flag in SERVER_VALUES.into_iter().chain([SERVER_RAM]) {
            found.extend(values(&text, flag).last().map(|it| setting(flag, json!(word(it)))));
        }
    }
    Ok(found)
}

/// The settings in the value of vLLM's flag. LMCache may be one of several connectors there.
pub(super) fn of_transfer(config: &Value, origin: &str) -> Vec<Setting> {
    let extra = &config["kv_connector_extra_config"];
    let children = extra["connectors"].as_array().into_iter().flatten();
    let mut found: Vec<_> = children.flat_map(|child| of_transfer(child, origin)).collect();
    if config["kv_connector"].as_str().is_some_and(|name| name.starts_with("LMCache")) {
        let own = extra.as_object().into_iter().flatten().map(|(name, it)| (name.as_str(), it));
        let own = own.filter(|(name, _)| name.starts_with(FLAG_PREFIX));
        for (name, value) in own.chain([(TRANSFER, &config["kv_connector"])]) {
            found.push(Setting { name: name.into(), origin: origin.into(), value: value.clone() });
        }
    }
    found
}

/// For each time that `flag` is given, the text from its value on.
fn values<'a>(text: &'a str, flag: &'a str) -> impl Iterator<Item = &'a str> {
    text.match_indices(flag).filter_map(move |(at, _)| {
        let rest = &text[at + flag.len()..];
        // In a Dockerfile's CMD, the flag is an item of a list.
        let rest =
            rest.strip_prefix("\",").or_else(|| rest.strip_prefix(['=', ' ', '\t', '\n']))?;
        Some(rest.trim_start_matches([' ', '\t', '\n', '\\']))
    })
}

/// The first word of `text`, as a shell unquotes it.
fn word(text: &str) -> String {
    let word = shlex::Shlex::new(text).next().unwrap_or_default();
    word.trim_end_matches([',', ']', ';']).to_owned()
}

/// The JSON object that `text` starts with, in a shell's quotes or in none.
fn object(text: &str) -> Option<Value> {
    let text = if text.starts_with('{') { text } else { &word(text) };
    let first = serde_json::Deserializer::from_str(text).into_iter::<Value>().next()?;
    first.ok().filter(Value::is_object)
}
