//! The `valkey` tier for a Redis or Valkey URL. Its password is left for a file to hold.

use kvrack_backend::Result;
use serde_json::{Value, json};

use super::{
    setting::{Settings, amount, items, note},
    url::{Url, is_host},
    yaml,
};

const PASSWORD_FILE: &str = "valkey-password";
const DEFAULT_TTL_SECONDS: f64 = 86_400.0;

pub(super) fn tier(settings: &mut Settings, url: &Url) -> Result<Value> {
    url.uses_only(&["db", "password"]);
    if !items(url.hosts).all(is_host) {
        // What is no host may be a password, so it is not shown.
        return Err(url.setting.mistake("has a bad host; write redis://user:password@host:6379"));
    }
    // LMCache reads the valkey_* keys and tls_enable for this scheme alone.
    let is_valkey = url.scheme.starts_with("valkey");
    let is_cluster = url.scheme == "redis-cluster"
        || is_valkey
            && settings.text("extra_config.valkey_mode")?.is_some_and(|it| it == "cluster");
    let is_tls = is_valkey && settings.flag("extra_config.tls_enable")? == Some(true)
        || matches!(url.scheme.as_str(), "rediss" | "valkeys");
    let in_path =
        url.path.strip_prefix('/').filter(|path| !path.is_empty() && url.scheme != "unix");
    let database = match url.parameter("db").or(in_path) {
        Some(text) => Some(amount(text).ok_or_else(|| {
            url.setting.mistake("its database is not a number; write redis://host:6379/0")
        })?),
        None if is_valkey && !is_cluster => settings.number("extra_config.valkey_database")?,
        None => None,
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
    let mut take = |part: &str| match url.scheme.as_str() {
        "resp" => (settings.take(&format!("extra_config.{part}")))
            .or_else(|| settings.take(&format!("resp_{part}"))),
        _ if is_valkey => settings.take(&format!("extra_config.valkey_{part}")),
        _ => None,
    };
    let password = take("password");
    if let Some(username) = user.is_empty().then(|| take("username")).flatten() {
        options["username"] = json!(username.literal(&username.text()?)?);
    }
    let has_password = url.login.or(url.parameter("password")).is_some() || password.is_some();
    if has_password || options.get("username").is_some() {
        options["password_file"] = json!(PASSWORD_FILE);
        note(format_args!(
            "the password is not printed; save it beside the config, in the file {PASSWORD_FILE}"
        ));
    }
    if is_valkey && settings.flag("extra_config.valkey_enable_ttl")? == Some(true) {
        let seconds = settings.number("extra_config.valkey_ttl_sec")?;
        options["expiry"] = json!(format!("{}s", seconds.unwrap_or(DEFAULT_TTL_SECONDS)));
    }
    Ok(json!({"type": "valkey", "options": options}))
}
