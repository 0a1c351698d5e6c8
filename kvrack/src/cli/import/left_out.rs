//! Why each setting that no tier has used is not carried over.

use std::collections::BTreeMap;

use kvrack_backend::did_you_mean;

use super::setting::{Setting, Settings, note};

/// The keys that make or shape a tier. A slip in one of them is worth a suggestion.
const STORAGE: &[&str] = &[
    "local_cpu",
    "local_cpu_use_hugepages",
    "max_local_cpu_size",
    "local_disk",
    "max_local_disk_size",
    "gds_path",
    "gds_backend",
    "use_gds",
    "enable_p2p",
    "p2p_host",
    "p2p_init_ports",
    "remote_url",
    "remote_storage_plugins",
    "blocking_timeout_secs",
    "cache_policy",
    "extra_config",
    "--l1-size-gb",
    "--l1-manager",
    "--l2-adapter",
];

/// A reason, and the parts of keys that it is for. The first that fits is given.
const REASONS: &[(&str, &str)] = &[
    ("Kubernetes sets it for a service, and it is no setting", "_service_ _tcp _udp"),
    (
        "the engine sets it; put chunk_tokens in vLLM's kv_connector_extra_config",
        "chunk_size chunk-size",
    ),
    ("kvrack gives back the exact bytes; a tier can have `compression: lossless`", "remote_serde"),
    ("a nixl tier has a capacity, and its own params", "extra_config.nixl_"),
    ("kvrack sizes its own buffers; see pool.staging", "gds_buffer cufile_buffer nixl_buffer"),
    (
        "kvrack hands KV from prefill to decode through peers or any shared tier; see \
         docs/prefill-decode.md",
        "enable_pd pd_ xpyd nixl_ enable_nixl transfer_channel",
    ),
    ("with it LMCache's sizes may be for one rank in all, so check the capacities", "first_rank"),
    (
        "kvrack writes and reads every tier; remove any that you do not want",
        "store_location retrieve_locations",
    ),
    ("kvrack reuses prefixes only, and does not blend", "blend"),
    (
        "a peers tier has one port and its own timeout, and needs no controller; see docs/fleet.md",
        "p2p controller worker instance_id distributed_url lookup_url",
    ),
    ("engines find kvrack's server by server.socket", "mp_host mp_port mp."),
    ("an fs tier places its temporary files, and reads a record at once", "fs_connector_re"),
    ("kvrack spreads a tier's chunks over all of its folders", "path_sharding"),
    ("the pool is shared by all ranks; see pool.numa", "numa"),
    ("the pool grows on demand, unless pool.preallocate is set", "lazy_memory reserve_local_cpu"),
    ("kvrack's keys are SHA-256, the same in every process", "hash_algorithm"),
    ("kvrack stores whole chunks, each with its header", "save_unfull_chunk save_chunk_meta"),
    ("kvrack always stores the chunks of a reply", "save_decode"),
    (
        "each pin has its own time, so give it to `kvrack pin --for`; a lookup keeps its chunks \
         from eviction for at most 60 s",
        "pin_timeout pin_check",
    ),
    ("each tier has a write mode; see docs/eviction.md", "store-policy"),
    ("write a tier for it by hand; see docs/backends.md", "l1-manager l1-path devdax-path"),
    ("set server.http for metrics and a status page", "internal_api statistics prometheus"),
    ("`kvrack events` has the stores and removals", "kv_events"),
    ("set KVRACK_LOG", "log_level"),
    ("kvrack sends no telemetry", "track_usage"),
    ("it was not fetched, so import what it serves too", "remote_config_url"),
    ("LMCache's plugins do not load in kvrack", "plugins plugin. plugin_locations external_ maru_"),
    (
        "it tunes LMCache's own code",
        "use_experimental layerwise async_loading py_enable_gc gpu_connector lookup \
         _threads http2 s3express hidden_state retrieve priority_limit script_",
    ),
];

pub(super) fn report(settings: Settings) {
    let mut names_by_reason = BTreeMap::<_, Vec<_>>::new();
    for (key, setting) in settings.0 {
        names_by_reason.entry(reason(&key, &setting)).or_default().push(setting.name);
    }
    for (reason, names) in names_by_reason {
        note(format_args!("{}: not carried over: {reason}", names.join(", ")));
    }
}

pub(super) fn is_storage(key: &str) -> bool {
    STORAGE.contains(&key)
}

/// Whether a file with this key can be taken for LMCache's.
pub(super) fn is_lmcaches(key: &str) -> bool {
    key == "config_file" || key.starts_with("--") || is_storage(key) || known_reason(key).is_some()
}

fn reason(key: &str, setting: &Setting) -> String {
    if key == "remote_serde" && setting.text().is_ok_and(|it| it.eq_ignore_ascii_case("cachegen")) {
        return "cachegen is lossy, and kvrack gives back the exact bytes, which take more room"
            .into();
    }
    if is_storage(key) && !key.starts_with("--") {
        return "the tier that it is for is not turned on".into();
    }
    known_reason(key).map(str::to_owned).unwrap_or_else(|| match did_you_mean(key, STORAGE) {
        _ if key.starts_with("extra_config.") => "no tier of this config has a use for it".into(),
        advice if advice.starts_with("did you mean") => format!("it is unknown; {advice}"),
        _ => "kvrack has no such setting".into(),
    })
}

fn known_reason(key: &str) -> Option<&'static str> {
    let fits = |parts: &str| parts.split_whitespace().any(|part| key.contains(part));
    REASONS.iter().find(|(_, parts)| fits(parts)).map(|(reason, _)| *reason)
}
