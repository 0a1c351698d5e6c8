//! The `s3` tier for `s3://BUCKET.HOST`. Its keys are left to the AWS variables.

use kvrack_backend::Result;
use serde_json::{Value, json};

use super::{
    setting::{Settings, note},
    url::Url,
};

pub(super) fn tier(settings: &mut Settings, url: &Url) -> Result<Value> {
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
