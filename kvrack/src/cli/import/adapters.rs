//! The tiers and the encryption for the `--l2-adapter` flags of `lmcache server`.

use kvrack_backend::Result;
use serde_json::{Value, json};

use super::{
    flags::ADAPTERS,
    local, remote,
    setting::{Setting, Settings},
};

/// An adapter's keys, and the keys of `extra_config` that mean the same for a remote.
const S3_KEYS: [(&str, &str); 4] = [
    ("s3_region", "s3_region"),
    ("disable_tls", "disable_tls"),
    ("aws_access_key_id", "aws_access_key_id"),
    ("aws_secret_access_key", "aws_secret_access_key"),
];
const RESP_KEYS: [(&str, &str); 2] = [("username", "username"), ("password", "password")];
const VALKEY_KEYS: [(&str, &str); 5] = [
    ("username", "valkey_username"),
    ("password", "valkey_password"),
    ("tls_enable", "tls_enable"),
    ("database_id", "valkey_database"),
    ("ttl_seconds", "valkey_ttl_sec"),
];

#[derive(Default)]
pub(super) struct Adapters {
    pub(super) tiers: Vec<Value>,
    pub(super) key_files: Vec<String>,
}

pub(super) fn read(settings: &mut Settings) -> Result<Adapters> {
    let mut adapters = Adapters::default();
    let Some(flag) = settings.take(ADAPTERS) else { return Ok(adapters) };
    for (number, fields) in flag.value.as_array().into_iter().flatten().enumerate() {
        let entry = |(key, value): (&String, &Value)| {
            let name = format!("{ADAPTERS} #{}: {key}", number + 1);
            (key.clone(), Setting { name, origin: flag.origin.clone(), value: value.clone() })
        };
        let mut own = Settings(fields.as_object().into_iter().flatten().map(entry).collect());
        own.0.retain(|_, setting| !setting.is_unset());

        let key_file = own.take("serde").as_ref().map(key_file).transpose()?.flatten();
        adapters.key_files.extend(key_file.filter(|file| !adapters.key_files.contains(file)));
        if let Some(tier) = tier(&mut own, &flag)? {
            adapters.tiers.push(tier);
            for setting in own.0.values() {
                setting.note("not carried over: its tier has no such option");
            }
        }
    }
    Ok(adapters)
}

/// The file with the key, if the adapter encrypts.
fn key_file(serde: &Setting) -> Result<Option<String>> {
    if serde.value["type"] != "aesgcm" {
        serde.note("not carried over: kvrack gives back the exact bytes, which may take more room");
        return Ok(None);
    }
    let path = serde.value["master_key_path"].as_str().filter(|path| !path.is_empty());
    let path = path.ok_or_else(|| serde.mistake("aesgcm has no key; add master_key_path"))?;
    serde.note(
        "becomes encryption, with AES-256-GCM for every tier but RAM; its key file must hold at \
         least 32 random bytes",
    );
    Ok(Some(serde.literal(path)?.to_owned()))
}

fn tier(own: &mut Settings, flag: &Setting) -> Result<Option<Value>> {
    let mut needed =
        |key| own.take(key).ok_or_else(|| flag.mistake(format_args!("one has no {key}; add it")));
    let kind = needed("type")?;
    let (url, keys) = match kind.text()?.as_str() {
        "fs" | "fs_native" => {
            let place = needed("base_path")?;
            return files(own, &place).map(Some);
        }
        "s3" => {
            let endpoint = needed("s3_endpoint")?.text()?;
            (format!("s3://{}", endpoint.trim_start_matches("s3://")), &S3_KEYS[..])
        }
        "resp" => {
            let (host, port) = (needed("host")?.text()?, needed("port")?.text()?);
            (format!("resp://{host}:{port}"), &RESP_KEYS[..])
        }
        "valkey" => (format!("valkey://{}", needed("startup_nodes")?.text()?), &VALKEY_KEYS[..]),
        _ => {
            kind.note(
                "only fs, fs_native, s3, resp and valkey are carried over; add a tier by hand",
            );
            return Ok(None);
        }
    };

    let mut remote = Settings(Default::default());
    let mut set = |key: &str, value: Value| {
        let (name, origin) = (flag.name.clone(), flag.origin.clone());
        remote.0.insert(key.to_owned(), Setting { name, origin, value });
    };
    set("remote_url", json!(url));
    set("extra_config.valkey_enable_ttl", json!(own.0.contains_key("ttl_seconds")));
    if own.flag("cluster_mode")? == Some(true) {
        set("extra_config.valkey_mode", json!("cluster"));
    }
    for (key, in_extra) in keys {
        remote.0.extend(own.take(key).map(|setting| (format!("extra_config.{in_extra}"), setting)));
    }
    Ok(remote::tiers(&mut remote)?.pop())
}

fn files(own: &mut Settings, place: &Setting) -> Result<Value> {
    let mut options = json!({"path": local::folders(place, &[place.text()?])?});
    match own.number("max_capacity_gb")?.filter(|gib| *gib > 0.0) {
        Some(gib) => options["max_size"] = json!(local::size(gib)),
        None => place.note(remote::UNBOUNDED_FOLDER),
    }
    local::with_direct(json!({"type": "fs", "options": options}), own, "use_odirect")
}
