//! What is refused before any request.

use kvrack_backend::{ErrorKind, Factory, Settings, Storage};
use kvrack_s3::S3Factory;
use serde_json::json;

#[test]
fn describing_reads_no_file_and_shows_no_secret() {
    let options = json!({
        "bucket": "kv", "endpoint": "https://[::1]:9000/s3/", "ca_file": "/absent/ca.pem",
        "access_key_id": "t0p", "secret_access_key_file": "/absent/key", "session_token": "t0p",
    });
    let description = S3Factory.describe(&Settings::new("s3", None, options)).unwrap();
    assert_eq!(description.storage, Storage::Shared);
    assert_eq!(description.options["concurrency"], 64);
    assert_eq!(description.options["part_size"], kvrack_backend::show_size(16 << 20));
    assert!(!format!("{description:?}").contains("t0p"));
}

#[test]
fn a_mistake_names_its_key_and_no_secret() {
    for (key, value, named) in [
        ("bucket", json!(null), "bucket"),
        ("bucket", json!("s3://kv/prod"), "bucket"),
        ("buckets", json!("kv"), "buckets"),
        ("prefix", json!("/prod"), "prefix"),
        ("prefix", json!("a/../b"), "prefix"),
        ("prefix", json!("a".repeat(901)), "prefix"),
        ("endpoint", json!("127.0.0.1:9000"), "endpoint"),
        ("endpoint", json!("http://127.0.0.1:90000"), "endpoint"),
        ("endpoint", json!("http://me:t0p@127.0.0.1"), "endpoint"),
        ("endpoint", json!("http://127.0.0.1/?token=t0p"), "endpoint"),
        ("endpoint", json!(["http://a", "http://b"]), "endpoint"),
        ("region", json!("us east"), "region"),
        ("checksums", json!("never"), "checksums"),
        ("concurrency", json!(0), "concurrency"),
        ("part_size", json!("4MiB"), "part_size"),
        ("access_key_id", json!("t0p"), "secret_access_key"),
        ("session_token", json!("t0p"), "access_key_id"),
    ] {
        let mut options = json!({"bucket": "kv"});
        options[key] = value;
        let error = S3Factory.describe(&Settings::new("s3", None, options)).unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(text.starts_with(&format!("options.{named}: ")) && !text.contains("t0p"), "{text}");
    }
}

#[tokio::test]
async fn a_ca_file_must_hold_certificates() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let begun = "-----BEGIN CERTIFICATE-----\nAAAA\n";
    for text in ["", "words", begun, &format!("{begun}-----END CERTIFICATE-----\n")] {
        std::fs::write(&file, text).unwrap();
        let options = json!({
            "bucket": "kv", "endpoint": "https://127.0.0.1:1", "region": "us-east-1",
            "access_key_id": "a", "secret_access_key": "b", "ca_file": file.path(),
        });
        let error = S3Factory.open(&Settings::new("s3", None, options)).await.err().unwrap();
        assert!(error.to_string().starts_with("options.ca_file: "), "{error}");
    }
}
