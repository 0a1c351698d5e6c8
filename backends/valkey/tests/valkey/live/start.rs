//! The mistakes that stop start-up, and the notice about size.

use std::fs;

use kvrack_backend::{ErrorKind, Factory, Settings};
use kvrack_test_servers::{Certificates, Valkey};
use kvrack_valkey::ValkeyFactory;
use serde_json::json;

use super::{SPLIT, contains, get, open, put, small_pieces};

const READER: &str = "+get +getrange +touch +scan +cluster|slots +asking";
const WRITER: &str = "+set +unlink +pexpire +persist +multi +exec";

async fn refused(settings: &Settings, expected: &str) {
    let error = ValkeyFactory.open(settings).await.err().expect(expected);
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(message.contains(expected) && !message.contains("t0p"), "{message}");
}

#[tokio::test]
async fn a_password_comes_from_an_option_a_file_or_the_url() {
    let (server, file) = (Valkey::start(), tempfile::NamedTempFile::new().unwrap());
    let url = |password: &str| format!("redis://:{password}@127.0.0.1:{}", server.port());
    let with = |more| small_pieces(&server, more);
    refused(&with(json!({"password": "t0p"})), "remove them if it has none").await;
    server.on_each::<()>("CONFIG SET requirepass t0p/s");
    refused(&with(json!({})), "wants a password").await;
    refused(&with(json!({"password": "t0p"})), "refuses the user and password").await;
    refused(&with(json!({"url": url("t0p")})), "refuses the user and password").await;
    refused(&with(json!({"password_file": file.path()})), "options.password_file").await;
    fs::write(&file, "t0p/s\n").unwrap();
    for more in [
        json!({"password": "t0p/s"}),
        json!({"password_file": file.path()}),
        json!({"url": url("t0p%2Fs")}),
    ] {
        put(&*open(&server, more).await, 1, 10).await.unwrap();
    }
    refused(&with(json!({"url": url("t0p%2Fs") + "/99"})), "switch database").await;
}

#[tokio::test]
async fn the_store_id_names_the_place_and_nothing_else() {
    let server = Valkey::start();
    let address = format!("127.0.0.1:{}", server.port());
    let id = async |more| open(&server, more).await.info().store_id.unwrap();
    assert_eq!(id(json!({})).await, format!("valkey://{address}/0/kvrack:"));
    server.on_each::<()>("CONFIG SET requirepass t0p");
    let other = json!({"url": format!("redis://:t0p@{address}/2"), "prefix": "a", "expiry": "1h"});
    assert_eq!(id(other).await, format!("valkey://{address}/2/a"));
}

#[tokio::test]
async fn the_documented_permissions_suffice_and_each_is_missed_at_start() {
    let server = Valkey::cluster();
    let login = json!({"username": "kv", "password": "t0p"});
    let grant =
        |rules: &str| server.on_each::<()>(&format!("ACL SETUSER kv reset on >t0p {rules}"));
    let (mut settings, all) = (small_pieces(&server, login.clone()), format!("{READER} {WRITER}"));
    for command in all.split(' ').map(|rule| &rule[1..]).filter(|command| *command != "asking") {
        grant(&format!("~kvrack:* {all} -{command}"));
        refused(&settings, &format!("no permission to run the '{command}' command")).await;
    }
    grant(&format!("~other:* {all}"));
    refused(&settings, "no permission to access").await;
    grant(&format!("~kvrack:* {all}"));
    put(&*open(&server, login).await, 1, SPLIT).await.unwrap();

    grant(&format!("%R~kvrack:* {READER}"));
    settings.read_only = true;
    let reader = &*ValkeyFactory.open(&settings).await.unwrap();
    assert_eq!(
        (contains(reader, 1).await, get(reader, 1).await),
        (Ok(Some(SPLIT)), Ok(Some(SPLIT)))
    );
}

#[tokio::test]
async fn a_replica_serves_only_a_read_only_tier() {
    let (primary, replica) = (Valkey::start(), Valkey::start());
    replica.on_each::<()>(&format!("REPLICAOF 127.0.0.1 {}", primary.port()));
    let mut settings = small_pieces(&replica, json!({}));
    refused(&settings, "read-only replica").await;
    settings.read_only = true;
    assert_eq!(contains(&*ValkeyFactory.open(&settings).await.unwrap(), 1).await, Ok(None));
}

#[tokio::test]
async fn the_wrong_kind_of_server_is_told() {
    let (alone, cluster) = (Valkey::start(), Valkey::cluster());
    refused(&small_pieces(&alone, json!({"cluster": true})), "is not part of a cluster").await;
    refused(&small_pieces(&cluster, json!({"cluster": false})), "is part of a cluster").await;
    let url = &alone.options()["url"];
    refused(&small_pieces(&alone, json!({"url": [url, url]})), "only its own URL").await;
}

#[tokio::test]
async fn a_sentinel_is_named_also_if_it_refuses_the_primarys_login() {
    let sentinel = Valkey::sentinel();
    let database = format!("redis://127.0.0.1:{}/1", sentinel.port());
    for more in [json!({}), json!({"password": "t0p"}), json!({"url": database})] {
        refused(&small_pieces(&sentinel, more), "is a Sentinel").await;
    }
}

#[tokio::test]
async fn a_client_certificate_reaches_every_node_and_each_mistake_in_it_is_told() {
    let (server, folder) = (Valkey::cluster_with_tls(), tempfile::tempdir().unwrap());
    let (own, other) = (server.certificates(), Certificates::create(folder.path()));
    server.on_each::<()>("CONFIG SET tls-auth-clients yes");
    let files = |certificate, key| json!({"cert_file": certificate, "key_file": key});
    for (more, expected) in [
        (json!({}), "wants a valid client certificate"),
        (json!({"password": "t0p"}), "wants a valid client certificate"),
        (files(&other.certificate, &other.key), "wants a valid client certificate"),
        (files(&own.certificate, &other.key), "does not fit options.cert_file"),
        (files(&own.certificate, &own.certificate), "holds no key"),
        (files(&own.key, &own.key), "holds no certificate"),
    ] {
        refused(&small_pieces(&server, more), expected).await;
    }
    let backend = &*open(&server, files(&own.certificate, &own.key)).await;
    for number in 0..20 {
        put(backend, number, 10).await.unwrap();
    }
    assert!(!server.on_each::<u32>("DBSIZE").contains(&0));
}

#[tokio::test]
async fn a_certificate_from_another_authority_is_refused() {
    let (server, folder) = (Valkey::with_tls(), tempfile::tempdir().unwrap());
    let other = Certificates::create(folder.path());
    for (ca_file, expected) in [
        (None, "invalid peer certificate"),
        (Some(other.ca), "invalid peer certificate"),
        (Some(other.key), "holds no certificate"),
        (Some(folder.path().join("absent")), "options.ca_file"),
    ] {
        refused(&small_pieces(&server, json!({"ca_file": ca_file})), expected).await;
    }
}

#[tokio::test]
async fn a_server_that_nothing_bounds_earns_a_notice() {
    let server = Valkey::start();
    let notices = async |more| open(&server, more).await.info().notices;
    assert!(notices(json!({})).await[0].contains("has no maxmemory"));
    assert_eq!(notices(json!({"expiry": "1h"})).await, [""; 0]);
    server.on_each::<()>("CONFIG SET maxmemory 1gb");
    assert!(notices(json!({"expiry": "1h"})).await[0].contains("noeviction"));
    server.on_each::<()>("CONFIG SET maxmemory-policy volatile-lru");
    assert_eq!(notices(json!({"expiry": "1h"})).await, [""; 0]);
    assert!(notices(json!({})).await[0].contains("volatile-lru"));
    server.on_each::<()>("CONFIG SET maxmemory-policy allkeys-lru");
    assert_eq!(notices(json!({})).await, [""; 0]);
    assert_eq!(server.names(), [""; 0]);
}
