//! Where credentials come from, and that no log has them.

use std::{env, fs, process::Command};

use super::*;

const OPTIONS: &str = "KVRACK_TEST_S3_OPTIONS";
const KEYS: [&str; 3] = ["access_key_id", "secret_access_key", "session_token"];

/// The environment and the log belong to the process, so each case is this test in a new one.
#[tokio::test]
async fn they_come_from_files_or_the_standard_chain_and_reach_no_log() {
    if let Ok(options) = env::var(OPTIONS) {
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).init();
        let s3 = open(serde_json::from_str(&options).unwrap()).await;
        put(&*s3, &record(1, 10)).await.unwrap();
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
}
