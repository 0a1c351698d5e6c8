//! Where credentials come from, and that no log has them.

use std::fs;

use kvrack_s3::Baseline;
use kvrack_test_servers::Fault;

use super::*;

const OPTIONS: &str = "KVRACK_TEST_S3_OPTIONS";

/// The environment and the log belong to the process, so each case is this test in a new one.
#[tokio::test]
async fn they_come_from_files_or_the_standard_chain_and_reach_no_log() {
    if let Ok(options) = env::var(OPTIONS) {
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).init();
        let options: Value = serde_json::from_str(&options).unwrap();
        let s3 = open(options.clone()).await;
        put(&*s3, &record(1, 10)).await.expect("a store after start-up");
        let bare = Baseline::open(&settings(options)).await.unwrap();
        bare.put("one", vec![1].into()).await.unwrap();
        bare.get("one", &mut [0]).await.unwrap();
        bare.remove("one").await.unwrap();
        return assert_eq!(finds(&*s3, &record(1, 10)).await, Ok(true));
    }
    let (minio, home) = (Minio::start(), tempfile::tempdir().unwrap());
    let mut bare = minio.options_allowing(&["s3:*"]);
    let values = KEYS.map(|key| bare[key].take().as_str().unwrap().to_owned());
    let run = |options: &Value, variables: &[(String, &String)]| {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--nocapture", "they_come_from_files"])
            .env_clear()
            .envs([("AWS_EC2_METADATA_DISABLED", "true"), (OPTIONS, &options.to_string())])
            .env("HOME", home.path())
            .envs(variables.iter().cloned())
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert_eq!(log.lines().find(|line| values.iter().any(|it| line.contains(it))), None);
        assert!(log.contains("TRACE"));
        if output.status.success() { Ok(()) } else { Err(log) }
    };

    let (mut files, mut variables) = (bare.clone(), Vec::new());
    for (key, value) in KEYS.iter().zip(&values) {
        fs::write(home.path().join(key), format!("{value}\n")).unwrap();
        files[format!("{key}_file")] = json!(home.path().join(key));
        variables.push((format!("AWS_{}", key.to_uppercase()), value));
    }
    assert_eq!(run(&files, &[]), Ok(()));
    assert_eq!(run(&bare, &variables), Ok(()));
    let log = run(&bare, &[]).unwrap_err();
    assert!(log.contains("set options.access_key_id and secret_access_key"), "{log}");

    let fails = |variables: &[(&str, String)], expected: [&str; 2]| {
        let variables: Vec<_> =
            variables.iter().map(|(key, it)| (format!("AWS_{key}"), it)).collect();
        let log = run(&bare, &variables).unwrap_err();
        assert!(expected.iter().all(|text| log.contains(text)), "{log}");
    };
    let file = |name| home.path().join(name).display().to_string();
    fs::write(file("config"), "[default]\ncredential_process = exit 3\n").unwrap();
    fails(&[("CONFIG_FILE", file("config"))], ["correct what the standard", "external process"]);
    let identity = [
        ("WEB_IDENTITY_TOKEN_FILE", file("token")),
        ("ENDPOINT_URL", format!("http://127.0.0.1:{}", minio.port())),
        ("ROLE_ARN", "arn:aws:iam::123456789012:role/kvrack".into()),
    ];
    fails(&identity, ["correct what the standard", "No such file"]);
    fs::write(file("token"), "unknown").unwrap();
    fails(&identity, ["correct what the standard", "InvalidParameterValue"]);
    let provider = Proxy::to(minio.port());
    provider.fail(Fault::SlowDown);
    let url = format!("http://127.0.0.1:{}", provider.port());
    fails(&[("CONTAINER_CREDENTIALS_FULL_URI", url)], ["after start-up", "cannot get credentials"]);
}
