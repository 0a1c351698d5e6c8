//! Mistakes that only the store can show, and the secrets that open it.

use kvrack_test_servers::{Minio, Valkey};
use serde_json::{Value, json};

use crate::host::{REPLAY, Replayed, host, keeps_secrets, with};

const PASSWORD: &str = "hunter2";
const WRONG: &str = "swordfish";

/// Each way to start refuses the tier, with an error that names it and says `problem`.
#[track_caller]
fn is_refused(kind: &str, options: Value, problem: &str) {
    let host = host(json!({"type": kind, "options": options}));
    host.run("check kv.yaml").ok();
    for args in ["check kv.yaml --probe", REPLAY, "serve -c kv.yaml --exit-when-idle 1s"] {
        host.run(args).ends(2, &["kv.yaml", "tier \"shared\"", problem]);
    }
}

/// A tier that has `secret` in the option `key`, or in a file that it names.
fn hides(kind: &str, options: &Value, (key, secret): (&str, &str), status: i32) {
    for given in [json!({key: secret}), json!({key: null, format!("{key}_file"): "secret"})] {
        let host = host(json!({"type": kind, "options": with(options.clone(), given)}));
        host.write("secret", format!("{secret}\n"));
        keeps_secrets(&host, &[secret], status);
    }
}

fn with_password() -> Valkey {
    let valkey = Valkey::start();
    valkey.on_each::<()>(&format!("ACL SETUSER default resetpass >{PASSWORD}"));
    valkey
}

#[test]
fn s3_tells_apart_the_bucket_the_credentials_the_permission_and_the_region() {
    let minio = Minio::start();
    let refused = |keys, problem| is_refused("s3", with(minio.options(), keys), problem);
    refused(json!({"bucket": "absent"}), "bucket does not exist");
    refused(json!({"secret_access_key": WRONG}), "credentials are wrong");
    refused(json!({"region": "eu-west-3"}), "region is wrong");
    let reader = minio.options_allowing(&["s3:ListBucket", "s3:GetObject"]);
    refused(reader.clone(), "s3:PutObject is missing");
    let read_only = Replayed::on(json!({"type": "s3", "read_only": true, "options": reader}));
    assert_eq!(read_only.tier["last_error"], Value::Null);
}

#[test]
fn valkey_refuses_a_password_that_is_wrong_or_missing() {
    let valkey = with_password();
    is_refused("valkey", valkey.options(), "password");
    is_refused("valkey", with(valkey.options(), json!({"password": WRONG})), "password");
}

#[test]
fn no_output_has_a_secret_of_s3() {
    let minio = Minio::start();
    hides("s3", &minio.options(), ("secret_access_key", Minio::SECRET), 0);
    hides("s3", &minio.options(), ("secret_access_key", WRONG), 2);
    let temporary = minio.options_allowing(&["s3:*"]);
    let secrets = ["access_key_id", "secret_access_key", "session_token"]
        .map(|key| temporary[key].as_str().unwrap());
    keeps_secrets(&host(json!({"type": "s3", "options": temporary})), &secrets, 0);
}

#[test]
fn no_output_has_a_secret_of_valkey() {
    let valkey = with_password();
    for (password, status) in [(PASSWORD, 0), (WRONG, 2)] {
        hides("valkey", &valkey.options(), ("password", password), status);
        let url = format!("redis://default:{password}@127.0.0.1:{}", valkey.port());
        keeps_secrets(
            &host(json!({"type": "valkey", "options": {"url": url}})),
            &[password],
            status,
        );
    }
}
