//! What is shown and refused without a real server.

use std::{
    io::{self, Read, Write},
    net::TcpListener,
    thread,
};

use kvrack_backend::{Description, ErrorKind, Factory, Result, Storage};
use kvrack_valkey::ValkeyFactory;
use serde_json::{Value, json};

fn describe(options: Value) -> Result<Description> {
    ValkeyFactory.describe(&crate::settings(json!({"url": "redis://db"}), options))
}

#[test]
fn defaults_are_shown_secrets_are_not_and_no_file_is_read() {
    let url = "valkeys://me:t0p@db:1/2";
    let description = describe(json!({"url": url, "ca_file": "/absent/ca.pem"})).unwrap();
    assert_eq!(description.storage, Storage::Shared);
    let expected = json!({
        "url": "valkeys://<hidden>@db:1/2", "cluster": "auto", "ca_file": "/absent/ca.pem",
        "prefix": "kvrack:", "expiry": "0s", "piece_size": kvrack_backend::show_size(1 << 20),
        "connections": 4,
    });
    assert_eq!(Value::Object(description.options), expected);
    assert_eq!(describe(json!({"password": "t0p"})).unwrap().options["password"], "<hidden>");
    describe(json!({"password_file": "/absent/password"})).unwrap();
}

#[test]
fn a_mistake_names_its_option_and_no_secret() {
    for (options, expected) in [
        (json!({"url": null}), "options.url: it is missing"),
        (json!({"url": "db:6379"}), "is not a server's URL"),
        (json!({"url": "http://me:t0p@db"}), "is not a server's URL"),
        (json!({"url": "redis://me:t0p/t0p@db"}), "percent-encode"),
        (json!({"url": "redis://t0p:12?t0p@db"}), "percent-encode"),
        (json!({"url": "unix:///socket?protocol=t0p"}), "is not a server's URL"),
        (json!({"url": "rediss://db#insecure"}), "is not a server's URL"),
        (json!({"url": ["redis://a", "rediss://b"]}), "the same scheme"),
        (json!({"url": ["redis://:t0p@a", "redis://b"]}), "the same scheme"),
        (json!({"url": "redis://:t0p@db", "password": "t0p"}), "options.password: is given in"),
        (json!({"url": "redis://me:t0p@db", "username": "you"}), "options.username: is given in"),
        (json!({"username": "me"}), "options.password: a user needs one"),
        (json!({"ca_file": "ca.pem"}), "options.ca_file: it is only for TLS"),
        (json!({"cert_file": "a", "key_file": "b"}), "options.cert_file: it is only for TLS"),
        (json!({"url": "rediss://db", "cert_file": "a"}), "options.key_file: it is missing"),
        (json!({"url": "rediss://db", "key_file": "b"}), "options.cert_file: it is missing"),
        (json!({"prefix": "a{}"}), "options.prefix: with {}"),
        (json!({"expiry": "5ms"}), "options.expiry: it is too short"),
        (json!({"piece_size": "1KiB"}), "options.piece_size: give a size"),
        (json!({"piece_size": "1GiB"}), "options.piece_size: give a size"),
        (json!({"connections": 17}), "over the limit of 16MiB"),
        (json!({"pasword": "t0p"}), "did you mean"),
    ] {
        let error = describe(options.clone()).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Config, "{options}");
        assert!(message.contains(expected) && !message.contains("t0p"), "{options}: {message}");
    }
}

#[tokio::test]
async fn a_server_that_lacks_a_command_stops_start_up_and_is_not_quoted_on_the_password() {
    for (more, expected) in
        [(json!({}), "Redis 7 or later"), (json!({"password": "t0p"}), "refuses the user")]
    {
        let stand_in = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}", stand_in.local_addr().unwrap());
        thread::spawn(move || {
            let (mut client, _) = stand_in.accept()?;
            client.read_exact(&mut [0])?;
            client.write_all(b"-ERR unknown command 'x', with args beginning with: 't0p'\r\n")?;
            io::copy(&mut client, &mut io::sink())
        });
        let error = ValkeyFactory.open(&crate::settings(json!({"url": url}), more)).await.err();
        let message = error.unwrap().to_string();
        assert!(message.contains(expected) && !message.contains("t0p"), "{message}");
    }
}
