//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.

use kvrack_test_servers::{Fault, free_port};

use super::*;

/// In a child, stores and finds a record. Tells whether this process is one.
async fn child_makes_a_round_trip() -> bool {
    let Some(options) = child_input() else { return false };
    let s3 = open(options).await;
    put(&*s3, &record(1, 1000)).await.unwrap();
    assert_eq!(finds(&*s3, &record(1, 1000)).await, Ok(true));
    true
}

fn url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

#[tokio::test]
async fn each_scheme_has_its_variable_in_either_case() {
    if child_makes_a_round_trip().await {
        return;
    }
    for (minio, method, own, other) in [
        (Minio::start(), "PUT", "HTTP_PROXY", "HTTPS_PROXY"),
        (Minio::start_tls(), "CONNECT", "HTTPS_PROXY", "HTTP_PROXY"),
    ] {
        let proxy = Proxy::to(minio.port());
        let (url, lower) = (&*url(proxy.port()), &*own.to_lowercase());
        let is_proxied = |variables: &[(&str, &str)]| {
            proxy.reset_counts();
            in_child(&minio.options(), variables).unwrap();
            proxy.count(method) > 0
        };
        assert!(is_proxied(&[(own, url)]));
        assert!(is_proxied(&[(lower, url), ("NO_PROXY", "other.test")]));
        assert!(!is_proxied(&[(other, url)]));
        assert!(!is_proxied(&[(own, url), ("NO_PROXY", "other.test, 127.0.0.1")]));
        assert!(!is_proxied(&[(lower, url), ("no_proxy", "127.0.0.0/8")]));
        assert!(!is_proxied(&[(own, url), ("NO_PROXY", "*")]));
    }
}

#[tokio::test]
async fn a_provider_of_credentials_uses_the_proxy_too() {
    if child_makes_a_round_trip().await {
        return;
    }
    let (minio, config) = (Minio::start(), tempfile::NamedTempFile::new().unwrap());
    let (proxy, options) = (Proxy::to(minio.port()), minio.options());
    let profiles = format!(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/kvrack\nsource_profile = root\n\
         [profile root]\naws_access_key_id = {}\naws_secret_access_key = {}\n",
        options["access_key_id"].as_str().unwrap(),
        Minio::SECRET,
    );
    std::fs::write(&config, profiles).unwrap();
    // Only the request for the role is a POST.
    proxy.fail_some(Fault::Refuse(403, "AccessDenied"), "POST ", usize::MAX);
    let variables = [
        ("AWS_CONFIG_FILE", config.path().display().to_string()),
        ("AWS_ENDPOINT_URL", url(minio.port())),
        ("HTTP_PROXY", url(proxy.port())),
    ];
    in_child(&without_keys(options), &variables).unwrap_err();
    assert!(proxy.count("POST") > 0);
}

#[tokio::test]
async fn a_proxy_that_is_down_is_named_without_its_password() {
    if child_makes_a_round_trip().await {
        return;
    }
    let (minio, proxy) = (Minio::start(), format!("http://me:t0p@127.0.0.1:{}", free_port()));
    let log = in_child(&minio.options(), &[("http_proxy", proxy)]).unwrap_err();
    assert!(log.contains("check the proxy in http_proxy") && !log.contains("t0p"), "{log}");
}
