//! The tiers for `remote_url` and `remote_storage_plugins`.

use kvrack_backend::Result;
use serde_json::{Value, json};

use super::{
    local, s3,
    setting::{Setting, Settings, amount, items},
    url::Url,
    valkey,
};

pub(super) const UNBOUNDED_FOLDER: &str =
    "the fs tier fills up to nine tenths of its mount; to take less, set options.max_size";

pub(super) fn tiers(settings: &mut Settings) -> Result<Vec<Value>> {
    let mut tiers = Vec::new();
    if let Some(plugins) = settings.take("remote_storage_plugins") {
        for name in plugins.list()? {
            tiers.extend(plugin(settings, &plugins, &name)?);
        }
    }
    if let Some(url) = settings.take("remote_url") {
        tiers.extend(by_url(settings, &url)?);
    }
    if !tiers.is_empty()
        && let Some(seconds) = settings.number("blocking_timeout_secs")?
    {
        tiers.iter_mut().for_each(|tier| tier["timeout"] = json!(format!("{seconds}s")));
    }
    Ok(tiers)
}

/// `name` is a kind, or `kind.instance`.
fn plugin(settings: &mut Settings, plugins: &Setting, name: &str) -> Result<Option<Value>> {
    let name = name.to_lowercase();
    let mut take = |own: &str, common: &[&str]| {
        let own = settings.take(&format!("extra_config.remote_storage_plugin.{name}.{own}"));
        own.or_else(|| common.iter().find_map(|key| settings.take(key)))
    };
    match name.split('.').next() {
        Some("redis") => match take("redis_url", &["extra_config.redis_url", "remote_url"]) {
            Some(url) => by_url(settings, &url),
            None => Ok(Some(json!({"type": "valkey", "options": {"url": "redis://localhost"}}))),
        },
        Some("fs") => {
            let place = take("base_path", &["extra_config.fs_base_path"]).ok_or_else(|| {
                plugins.mistake("fs has no folder; add extra_config.fs_base_path")
            })?;
            files(settings, &place, &place.list()?).map(Some)
        }
        _ => {
            plugins.note("only redis and fs are carried over; any other needs a kvrack plugin");
            Ok(None)
        }
    }
}

fn by_url(settings: &mut Settings, setting: &Setting) -> Result<Option<Value>> {
    let text = setting.text()?;
    let url = Url::parse(setting, &text)?;
    let tier = match url.scheme.as_str() {
        "redis" | "rediss" | "redis-cluster" | "resp" | "unix" | "valkey" | "valkeys" => {
            valkey::tier(settings, &url)?
        }
        "s3" => s3::tier(settings, &url)?,
        "fs" => files(settings, setting, &Vec::from_iter(items(url.path).map(str::to_owned)))?,
        "mock" => mock(&url)?,
        scheme => {
            setting.note(format_args!(
                "not carried over: kvrack has no backend for {scheme}://; hosts can share a \
                 peers, fs, valkey or s3 tier, and the engines of one host share its server"
            ));
            return Ok(None);
        }
    };
    Ok(Some(tier))
}

fn files(settings: &mut Settings, place: &Setting, paths: &[String]) -> Result<Value> {
    let first = paths.get(..1).ok_or_else(|| place.mistake("names no folder; add one"))?;
    if paths.len() > 1 {
        place.note("only its first folder is carried over, since an fs tier has one");
    }
    let tier = json!({"type": "fs", "options": {"path": local::folders(place, first)?}});
    place.note(UNBOUNDED_FOLDER);
    local::with_direct(tier, settings, "extra_config.fs_connector_use_odirect")
}

/// `mock://GIB/?peeking_latency=MS&read_throughput=GIBPS&write_throughput=GIBPS`.
fn mock(url: &Url) -> Result<Value> {
    url.uses_only(&["peeking_latency", "read_throughput", "write_throughput"]);
    let number = |text: &str| {
        amount(text).ok_or_else(|| {
            url.setting.mistake("write numbers, as in mock://100/?peeking_latency=1")
        })
    };
    let parameter = |name, default| url.parameter(name).map_or(Ok(default), number);
    let options = json!({
        "latency": format!("{}ms", parameter("peeking_latency", 1.0)?),
        "read_throughput": local::size(parameter("read_throughput", 2.0)?),
        "write_throughput": local::size(parameter("write_throughput", 2.0)?),
    });
    Ok(json!({"type": "mock", "capacity": local::size(number(url.hosts)?), "options": options}))
}
