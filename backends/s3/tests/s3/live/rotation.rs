//! Credentials that are replaced while the tier is open.

use std::{
    fs,
    io::{Read as _, Write as _},
    net::TcpListener,
    path::Path,
};

use kvrack_test_servers::Fault;

use super::*;

fn text<'a>(options: &'a Value, key: &str) -> &'a str {
    options[key].as_str().unwrap()
}

/// A MinIO, and a child's input: its port, and two sets of options with different keys.
fn two_identities() -> (Minio, Value) {
    let minio = Minio::start();
    let [old, new] = [(); 2].map(|()| minio.options_allowing(&["s3:*"]));
    let input = json!({"port": minio.port(), "old": old, "new": new});
    (minio, input)
}

/// Runs the test in a child, with `variable` naming a file that it may write.
fn in_child_with_file(variable: &str) {
    let ((_minio, input), folder) = (two_identities(), tempfile::tempdir().unwrap());
    in_child(&input, &[(variable, folder.path().join("file"))]).unwrap();
}

/// In a child, refuses the old keys until `write` has put the new ones into their files.
async fn survives(refusal: Fault, options: impl FnOnce(Value) -> Value, write: impl Fn(&Value)) {
    let input = child_input().unwrap();
    let (proxy, old) = (Proxy::to(input["port"].as_u64().unwrap() as u16), &input["old"]);
    write(old);
    let endpoint = format!("http://127.0.0.1:{}", proxy.port());
    let s3 = open(options(with(without_keys(old.clone()), "endpoint", endpoint))).await;
    put(&*s3, &record(1, 10)).await.unwrap();

    proxy.fail_some(refusal, text(old, "access_key_id"), usize::MAX);
    assert!(s3.headers(vec![key(1)]).await[0].is_err());
    write(&input["new"]);
    look_up_until(&*s3, Result::is_ok).await.unwrap();
    // Reads and writes have clients of their own.
    assert_eq!(finds(&*s3, &record(1, 10)).await, Ok(true));
    put(&*s3, &record(2, 10)).await.unwrap();
}

async fn a_profile_is_read_again(variable: &str, refusal: Fault) {
    if child_input().is_none() {
        return in_child_with_file(variable);
    }
    let write = |keys: &Value| {
        let lines = KEYS.map(|key| format!("aws_{key} = {}\n", text(keys, key))).concat();
        fs::write(env::var(variable).unwrap(), format!("[default]\n{lines}")).unwrap();
    };
    survives(refusal, |options| options, write).await;
}

#[tokio::test]
async fn the_credentials_file_is_read_again() {
    a_profile_is_read_again("AWS_SHARED_CREDENTIALS_FILE", Fault::Refuse(400, "ExpiredToken"))
        .await;
}

#[tokio::test]
async fn the_config_file_is_read_again() {
    a_profile_is_read_again("AWS_CONFIG_FILE", Fault::Refuse(403, "InvalidAccessKeyId")).await;
}

#[tokio::test]
async fn the_files_in_the_options_are_read_again() {
    if child_input().is_none() {
        return in_child_with_file("STEM");
    }
    let path = |key| Path::new(&env::var("STEM").unwrap()).with_extension(key);
    let name_file = |options, key| with(options, &format!("{key}_file"), json!(path(key)));
    let write = |keys: &Value| {
        for key in KEYS {
            fs::write(path(key), text(keys, key)).unwrap();
        }
    };
    let refusal = Fault::Refuse(403, "InvalidAccessKeyId");
    survives(refusal, |options| KEYS.into_iter().fold(options, name_file), write).await;
}

/// MinIO takes no web identity without a provider of them, so a stand-in plays the token service.
#[tokio::test]
async fn a_web_identity_token_is_read_again() {
    let Some(input) = child_input() else {
        let ((_minio, input), folder) = (two_identities(), tempfile::tempdir().unwrap());
        let variables = [
            ("AWS_WEB_IDENTITY_TOKEN_FILE", folder.path().join("token").display().to_string()),
            ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/kvrack".into()),
            ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", token_service(input.clone()))),
        ];
        return in_child(&input, &variables).unwrap();
    };
    let write = |keys: &Value| {
        let token = if *keys == input["old"] { "old" } else { "new" };
        fs::write(env::var("AWS_WEB_IDENTITY_TOKEN_FILE").unwrap(), token).unwrap();
    };
    survives(Fault::Refuse(400, "ExpiredToken"), |options| options, write).await;
}

/// Gives the keys that the token `old` or `new` names, on the port that it returns.
fn token_service(identities: Value) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut request, mut byte, mut token) = (Vec::new(), [0], [0; 3]);
            // The token is the request's last parameter.
            while !request.ends_with(b"WebIdentityToken=") {
                client.read_exact(&mut byte).unwrap();
                request.extend(byte);
            }
            client.read_exact(&mut token).unwrap();
            let keys = &identities[str::from_utf8(&token).unwrap()];
            let [id, secret, token] = KEYS.map(|key| text(keys, key));
            let action = "AssumeRoleWithWebIdentity";
            let body = format!(
                "<{action}Response><{action}Result><Credentials>\
                 <AccessKeyId>{id}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey>\
                 <SessionToken>{token}</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>\
                 </Credentials></{action}Result></{action}Response>"
            );
            let head = "HTTP/1.1 200 OK\r\nConnection: close";
            write!(client, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        }
    });
    port
}
