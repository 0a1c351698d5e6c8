//! The tiers for `remote_url` and `remote_storage_plugins`. No password or key goes into them.

use kvrack_backend::Result;
use serde_json::{Value, json};

use super::{
    local, note,
    setting::{Setting, Settings, amount, items},
    url::Url,
    yaml,
};

const PASSWORD_FILE: &str = "valkey-password";
const DEFAULT_TTL_SECONDS: f64 = 86_400.0;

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
            valkey(settings, &url)?
        }
        "s3" => s3(settings, &url)?,
        "fs" => files(settings, setting, &Vec::from_iter(items(url.path).map(str::to_owned)))?,
        "mock" => mock(&url)?,
        scheme => {
            setting.note(format_args!(
                "not carried over: kvrack has no backend for {scheme}://; hosts can share a \
                 valkey or an s3 tier, and the engines of one host share its server"
            ));
            return Ok(None);
        }
    };
    Ok(Some(tier))
}

fn valkey(settings: &mut Settings, url: &Url) -> Result<Value> {
    url.uses_only(&["db", "password"]);
    let is_cluster = settings.text("extra_config.valkey_mode")?.is_some_and(|it| it == "cluster")
        || url.scheme == "redis-cluster";
    let is_tls = settings.flag("extra_config.tls_enable")? == Some(true)
        || matches!(url.scheme.as_str(), "rediss" | "valkeys");
    let in_path =
        url.path.strip_prefix('/').filter(|path| !path.is_empty() && url.scheme != "unix");
    let database = match url.parameter("db").or(in_path) {
        Some(text) => Some(amount(text).ok_or_else(|| {
            url.setting.mistake("its database is not a number; write redis://host:6379/0")
        })?),
        None => settings.number("extra_config.valkey_database")?.filter(|_| !is_cluster),
    };
    // With no colon, what stands before the @ may be the password.
    let user = url.login.and_then(|login| login.split_once(':')).map_or("", |(user, _)| user);
    let user =
        if user.is_empty() { String::new() } else { format!("{}@", url.setting.literal(user)?) };
    let urls = if url.scheme == "unix" {
        let query = database.map(|number| format!("?db={number}")).unwrap_or_default();
        vec![format!("unix://{}{query}", url.path)]
    } else {
        let scheme = if is_tls { "rediss" } else { "redis" };
        let path = database.map(|number| format!("/{number}")).unwrap_or_default();
        items(url.hosts).map(|host| format!("{scheme}://{user}{host}{path}")).collect()
    };

    let mut options = json!({"url": yaml::one_or_list(&urls)});
    if is_cluster {
        options["cluster"] = json!(true);
    }
    let mut take =
        |keys: [&str; 3]| keys.map(|key| settings.take(key)).into_iter().flatten().next();
    let username = take(["extra_config.valkey_username", "extra_config.username", "resp_username"]);
    let password = take(["extra_config.valkey_password", "extra_config.password", "resp_password"]);
    if let Some(username) = username.filter(|_| user.is_empty()) {
        options["username"] = json!(username.literal(&username.text()?)?);
    }
    let has_password = url.login.or(url.parameter("password")).is_some() || password.is_some();
    if has_password || options.get("username").is_some() {
        options["password_file"] = json!(PASSWORD_FILE);
        note(format_args!(
            "the password is not printed; save it beside the config, in the file {PASSWORD_FILE}"
        ));
    }
    if settings.flag("extra_config.valkey_enable_ttl")? == Some(true) {
        let seconds = settings.number("extra_config.valkey_ttl_sec")?;
        options["expiry"] = json!(format!("{}s", seconds.unwrap_or(DEFAULT_TTL_SECONDS)));
    }
    Ok(json!({"type": "valkey", "options": options}))
}

fn s3(settings: &mut Settings, url: &Url) -> Result<Value> {
    url.uses_only(&[]);
    let (bucket, host) = bucket_and_host(url.hosts).ok_or_else(|| {
        url.setting.mistake("names no bucket; write s3://BUCKET.HOST or s3://BUCKET.HOST:PORT")
    })?;
    let mut options = json!({"bucket": bucket});
    let prefix = url.path.trim_matches('/');
    if !prefix.is_empty() {
        options["prefix"] = json!(format!("{prefix}/"));
    }
    if let Some(host) = host {
        let is_plain = settings.flag("extra_config.disable_tls")? == Some(true);
        options["endpoint"] =
            json!(format!("{}://{host}", if is_plain { "http" } else { "https" }));
    }
    if let Some(region) = settings.take("extra_config.s3_region") {
        options["region"] = json!(region.literal(&region.text()?)?);
    }
    let keys = ["extra_config.aws_access_key_id", "extra_config.aws_secret_access_key"];
    if keys.map(|key| settings.take(key)).iter().any(Option::is_some) || url.login.is_some() {
        note(
            "the S3 credentials are not printed; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY \
             where kvrack runs",
        );
    }
    Ok(json!({"type": "s3", "options": options}))
}

/// LMCache names the bucket in the host. The host is `None` where the SDK finds it by itself.
fn bucket_and_host(name: &str) -> Option<(&str, Option<&str>)> {
    if name.parse::<std::net::SocketAddr>().is_ok() || name.parse::<std::net::IpAddr>().is_ok() {
        return None;
    }
    // A bucket's name may have dots, which only Amazon's own hosts tell from the host's.
    let is_amazon = name.ends_with(".amazonaws.com") && !name.contains(".vpce-");
    let Some(dot) = (if is_amazon { name.rfind(".s3") } else { name.find('.') }) else {
        return (!is_amazon && !name.is_empty() && !name.contains(':')).then_some((name, None));
    };
    let (bucket, host) = (&name[..dot], &name[dot + 1..]);
    let is_special = ["fips", "dualstack", "accelerate"].iter().any(|word| host.contains(word));
    Some((bucket, (!is_amazon || is_special).then_some(host)))
}

fn files(settings: &mut Settings, place: &Setting, paths: &[String]) -> Result<Value> {
    let tier = local::unbounded("disk", place, paths)?;
    place.note("hosts cannot share a disk tier's folder; give each its own");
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
