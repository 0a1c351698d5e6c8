//! The tier's options, checked without reading a file or reaching a server.

use std::{ops::RangeInclusive, path::PathBuf};

use kvrack_backend::{Description, MAX_PAYLOAD, Options, Result, Secret, Settings, Storage};

/// S3 takes no smaller part. The longest payload then has 205, of the 10,000 allowed.
const PART_SIZES: RangeInclusive<u64> = 5 << 20..=MAX_PAYLOAD as u64;
const PART_SIZE: u64 = 16 << 20;

/// Leaves room for the rest of a name in S3's 1,024 bytes.
const MAX_PREFIX: usize = 900;

pub(crate) struct Config {
    pub(crate) bucket: String,
    /// Empty, or with a final slash.
    pub(crate) prefix: String,
    pub(crate) endpoint: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) path_style: bool,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) keys: Option<Keys>,
    pub(crate) checksums: bool,
    pub(crate) concurrency: usize,
    pub(crate) part_size: usize,
    pub(crate) description: Description,
}

#[derive(Clone)]
pub(crate) struct Keys {
    pub(crate) id: Secret,
    pub(crate) secret: Secret,
    pub(crate) token: Option<Secret>,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let mut options = settings.options()?;
        let (bucket, prefix) = (options.text("bucket")?, options.text("prefix")?);
        let (endpoints, region) = (options.urls("endpoint")?, options.text("region")?);
        let (path_style, ca_file) = (options.bool("path_style", false)?, options.path("ca_file")?);
        let id = options.secret("access_key_id")?;
        let secret = options.secret("secret_access_key")?;
        let token = options.secret("session_token")?;
        let checksums =
            options.choice("checksums", &[("default", true), ("when_required", false)])?;
        let concurrency = options.integer("concurrency", 64, 1..=1024)? as usize;
        let part_size = options.size("part_size")?.unwrap_or(PART_SIZE);
        let mut shown = options.finish()?;
        shown.insert("part_size".into(), kvrack_backend::show_size(part_size).into());

        let Some(bucket) = bucket.filter(|name| is_name(name, ".-_")) else {
            let problem =
                "give the bucket's name alone, such as kv-cache; a folder in it goes in prefix";
            return Err(options.error("bucket", problem));
        };
        if region.as_ref().is_some_and(|name| !is_name(name, "-")) {
            return Err(options.error("region", "give a region's name, such as us-east-1"));
        }
        if !PART_SIZES.contains(&part_size) {
            return Err(options.error("part_size", "give a size from 5MiB to 1GiB"));
        }
        let keys = match (id, secret, token) {
            (Some(id), Some(secret), token) => Some(Keys { id, secret, token }),
            (None, None, None) => None,
            (id, ..) => {
                let missing = if id.is_none() { "access_key_id" } else { "secret_access_key" };
                let problem =
                    "is missing; give both keys, or no credentials for the standard chain";
                return Err(options.error(missing, problem));
            }
        };
        Ok(Self {
            bucket,
            prefix: checked_prefix(&options, &prefix.unwrap_or_default())?,
            endpoint: checked_endpoint(&options, &endpoints)?,
            region,
            path_style,
            ca_file,
            keys,
            checksums,
            concurrency,
            part_size: part_size as usize,
            description: Description::new(Storage::Shared, shown),
        })
    }
}

fn is_name(text: &str, marks: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

fn checked_prefix(options: &Options, prefix: &str) -> Result<String> {
    if prefix.is_empty() {
        return Ok(String::new());
    }
    let folders = prefix.strip_suffix('/').unwrap_or(prefix);
    // Stores and proxies disagree on what such folders mean.
    let is_unclear = folders.split('/').any(|name| matches!(name, "" | "." | ".."));
    if is_unclear || folders.contains(char::is_control) || folders.len() > MAX_PREFIX {
        let problem = format!(
            "give folders such as prod/kv/, in at most {MAX_PREFIX} bytes, with no leading slash, \
             no control character and no folder that is empty, . or .."
        );
        return Err(options.error("prefix", problem));
    }
    Ok(format!("{folders}/"))
}

/// The SDK logs the endpoint, so one that could hold a secret never reaches it.
fn checked_endpoint(options: &Options, urls: &[String]) -> Result<Option<String>> {
    let problem = match urls {
        [] => return Ok(None),
        [url] if Secret::hide_in_url(url) != *url => {
            "takes no user, password or query; use access_key_id and secret_access_key"
        }
        [url] if is_http_url(url) => return Ok(Some(url.trim_end_matches('/').to_owned())),
        _ => "give one URL, such as https://s3.example.com:9000",
    };
    Err(options.error("endpoint", problem))
}

fn is_http_url(url: &str) -> bool {
    let Some(("http" | "https", rest)) = url.split_once("://") else { return false };
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (host, port) = match authority.rsplit_once(':') {
        Some(pair) if !authority.ends_with(']') => pair,
        _ => (authority, "0"),
    };
    let ipv6 = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    ipv6.map_or(is_name(host, ".-_"), |address| address.parse::<std::net::Ipv6Addr>().is_ok())
        && port.parse::<u16>().is_ok()
        && (path.is_empty() || is_name(path, "/.-_~"))
}
