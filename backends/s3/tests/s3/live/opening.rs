//! Each mistake that stops start-up has its own message.

use kvrack_backend::ErrorKind;
use kvrack_test_servers::Fault;

use super::*;

const READ: [&str; 2] = ["s3:ListBucket", "s3:GetObject"];

pub(super) async fn refused(options: Value, expected: &str) {
    let secret = options["secret_access_key"].as_str().unwrap().to_owned();
    let error = S3Factory.open(&settings(options)).await.err().unwrap();
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(text.contains(expected) && !text.contains(&secret), "{text}");
}

#[tokio::test]
async fn the_bucket_the_credentials_and_the_region_are_told_apart() {
    let minio = Minio::start();
    for (key, value, expected) in [
        ("bucket", "absent", "the bucket does not exist"),
        ("access_key_id", "nobody", "the credentials are wrong"),
        ("secret_access_key", "mistyped", "the credentials are wrong"),
        ("session_token", "mistyped", "the credentials are wrong"),
        ("session_token", "two\nlines", "give the value alone"),
        ("region", "eu-west-1", "the region is wrong"),
        ("endpoint", &format!("https://127.0.0.1:{}", minio.port()), "does not speak TLS"),
    ] {
        refused(with(minio.options(), key, value), expected).await;
    }
    // How Amazon says it.
    let proxy = Proxy::to(minio.port());
    proxy.fail(Fault::Refuse(301, "PermanentRedirect"));
    refused(minio.options_at(proxy.port()), "the region is wrong").await;
}

#[tokio::test]
async fn each_missing_permission_is_named() {
    let minio = Minio::start();
    for (allowed, missing) in [
        (["s3:GetObject", "s3:PutObject"], "s3:ListBucket"),
        (["s3:ListBucket", "s3:PutObject"], "s3:GetObject"),
        (READ, "s3:PutObject"),
    ] {
        refused(minio.options_allowing(&allowed), &format!("{missing} is missing")).await;
    }
    let mut reader = settings(minio.options_allowing(&READ));
    reader.read_only = true;
    assert_eq!(S3Factory.open(&reader).await.unwrap().info().notices, [""; 0]);

    let s3 = open(minio.options_allowing(&[READ[0], READ[1], "s3:PutObject"])).await;
    assert!(s3.info().notices[0].contains("s3:DeleteObject is missing"));
    let removed = s3.remove(put_small(&*s3, 2).await).await;
    assert!(removed.iter().all(Result::is_err), "{removed:?}");
}

#[tokio::test]
async fn a_store_that_throttles_or_stalls_opens() {
    let minio = Minio::start();
    for fault in [Fault::SlowDown, Fault::Hold] {
        let proxy = Proxy::to(minio.port());
        proxy.fail(fault);
        let s3 = open(minio.options_at(proxy.port())).await;
        proxy.heal();
        assert_eq!(s3.contains(vec![key(1)]).await, [Ok(None)]);
    }
}

#[tokio::test]
async fn a_private_ca_must_be_named() {
    let minio = Minio::start_tls();
    refused(with(minio.options(), "ca_file", Value::Null), "set options.ca_file").await;
    let s3 = open(minio.options()).await;
    for record in [record(1, 1000), record(2, LARGE)] {
        put(&*s3, &record).await.unwrap();
        assert_eq!(finds(&*s3, &record).await, Ok(true));
    }
}
