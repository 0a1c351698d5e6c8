//! `kvrack import-lmcache`: prints the kvrack config that matches an LMCache one.
//!
//! Each translation takes the settings that it uses, and whatever is left gets a note. A note names a
//! setting and does not quote its value, which may be a secret.

mod adapters;
mod compose;
mod container;
mod files;
mod flags;
mod kubernetes;
mod left_out;
mod local;
mod peers;
mod plain;
mod remote;
mod s3;
mod setting;
mod sources;
mod url;
mod valkey;
mod variables;
mod yaml;

use std::{collections::BTreeMap, path::PathBuf, slice};

use kvrack_backend::{Error, Result};
use kvrack_manager::Config;
use serde_json::{Value, json};

use super::output;
use setting::{Setting, Settings, note};

#[derive(clap::Args)]
pub(super) struct Args {
    /// LMCache's YAML, a .env file, a script, a Compose file, Kubernetes manifests, vLLM's
    /// --kv-transfer-config, or - for standard input. Later files override earlier ones, and
    /// LMCACHE_* variables override all [default: $LMCACHE_CONFIG_FILE]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The service, container or ConfigMap to import, if several have different settings
    #[arg(long, value_name = "NAME", requires = "files")]
    container: Option<String>,
    /// How many LMCache workers this host runs, usually one for each GPU. Its sizes are for each
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    ranks: u32,
}

pub(super) fn run(args: &Args, json: bool) -> Result<()> {
    let mut settings = sources::read(&args.files, args.container.as_deref())?;
    require_storage(&mut settings)?;
    let mut tiers = local::tiers(&mut settings, args.ranks)?;
    tiers.extend(peers::tier(&mut settings)?);
    tiers.extend(remote::tiers(&mut settings)?);
    let adapters = adapters::read(&mut settings)?;
    tiers.extend(adapters.tiers);
    share_keys(&mut settings, &mut tiers)?;
    separate_folders(&mut tiers);
    let hugepages = settings.flag("local_cpu_use_hugepages")?;
    note_unfull_chunks(&mut settings)?;
    left_out::report(settings);
    if tiers.is_empty() {
        return Err(Error::config(
            "no storage in this config becomes a tier; write one by hand, or use the default config",
        ));
    }

    let mut config = json!({"tiers": tiers});
    if hugepages == Some(true) {
        config["pool"] = json!({"hugepages": true});
    }
    if !adapters.key_files.is_empty() {
        config["encryption"] = json!({"key_files": adapters.key_files});
    }
    check(config.clone()).map_err(|error| error.context("the imported config"))?;
    note("kvrack cannot read LMCache's chunks, so the cache starts empty");
    output::report(&yaml::Document(config), json)
}

/// An engine that joins `lmcache server` has no storage of its own, so the defaults would mislead.
fn require_storage(settings: &mut Settings) -> Result<()> {
    match settings.take(flags::TRANSFER) {
        Some(flag) if flag.value == flags::SERVER_CONNECTOR && !local::is_server(settings) => {
            Err(flag.mistake(
                "the storage is that of `lmcache server`; give the file with its command too",
            ))
        }
        _ => Ok(()),
    }
}

/// LMCache stores a prompt's last, short chunk. kvrack gets as far with its small default chunks.
fn note_unfull_chunks(settings: &mut Settings) -> Result<()> {
    let Some(setting) = settings.take("save_unfull_chunk") else { return Ok(()) };
    if setting.flag()? {
        setting.note(
            "leave chunk_tokens unset in vLLM; a chunk is then one of its blocks, so a hit reaches \
             the last whole block of a prompt",
        );
        if let Some(size) = settings.take("chunk_size") {
            size.note("not carried over: kvrack stores single blocks, which gives longer hits");
        }
    } else {
        setting.note("needs nothing: kvrack too stores only whole chunks");
    }
    Ok(())
}

/// Carries over the settings that LMCache has once and kvrack has for each tier.
fn share_keys(settings: &mut Settings, tiers: &mut [Value]) -> Result<()> {
    let server_policy = settings.take("--eviction-policy").filter(|it| {
        let is_lru = it.value == "LRU";
        if !is_lru {
            it.note("not carried over: kvrack has no such policy; see docs/eviction.md");
        }
        is_lru
    });
    let policy =
        server_policy.or_else(|| settings.take("cache_policy")).as_ref().map(policy).transpose()?;
    let is_audited = settings.flag("extra_config.audit_backend_enabled")? == Some(true);
    if policy.is_none() && tiers.iter().any(|tier| tier.get("capacity").is_some()) {
        note("eviction is learned and not LMCache's LRU; to keep that, give tiers `eviction: lru`");
    }
    for tier in tiers {
        if let (Some(policy), Some(_)) = (&policy, tier.get("capacity")) {
            tier["eviction"] = json!(policy);
        }
        if is_audited && tier["type"] != "cpu" {
            tier["audit"] = json!("audit.jsonl");
        }
    }
    Ok(())
}

/// LMCache's backends can share a folder and kvrack's tiers cannot, so a later one moves into it.
fn separate_folders(tiers: &mut [Value]) {
    let mut owners = BTreeMap::new();
    for (index, tier) in tiers.iter_mut().enumerate() {
        let folders = match tier.pointer_mut("/options/path") {
            Some(Value::Array(folders)) => folders.as_mut_slice(),
            Some(folder) => slice::from_mut(folder),
            None => continue,
        };
        for folder in folders {
            let path = PathBuf::from(folder.as_str().unwrap_or_default());
            if *owners.entry(path.clone()).or_insert(index) != index {
                let own = path.join(format!("tier-{index}"));
                note(format_args!("{path:?} is named twice, so the later tier gets {own:?}"));
                *folder = json!(own);
            }
        }
    }
}

fn policy(setting: &Setting) -> Result<String> {
    match setting.text()?.to_lowercase() {
        name if ["lru", "lfu", "fifo", "mru"].contains(&name.as_str()) => Ok(name),
        _ => Err(setting.mistake("is no policy; write LRU, LFU, FIFO or MRU")),
    }
}

/// As `kvrack check` does, which creates and connects to nothing.
fn check(mut config: Value) -> Result<()> {
    // The default needs a home folder, which a container may lack.
    config["state_dir"] = json!(".");
    for warning in crate::builder(Config::from_value(config)?).check()?.warnings {
        output::note(format_args!("warning: {warning}"));
    }
    Ok(())
}
