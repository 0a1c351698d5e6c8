//! What lies on the server, and what happens when others change it.

use kvrack_backend::{Cursor, ErrorKind, KeyFilter, Listing};
use kvrack_test_servers::Valkey;
use serde_json::json;
use tokio::task::JoinSet;

use super::{SPLIT, contains, get, key, open, put, record};

fn head(number: u8) -> String {
    format!("kvrack:v1:{{{}}}", key(number))
}

fn lifetimes(server: &Valkey) -> Vec<i64> {
    server.names().iter().map(|name| server.on_node(0, &format!("PTTL {name}"))).collect()
}

#[tokio::test]
async fn a_record_with_a_piece_missing_is_a_miss_and_can_be_stored_again() {
    let server = Valkey::start();
    let backend = &*open(&server, json!({})).await;
    put(backend, 1, SPLIT).await.unwrap();
    for piece in 1..4 {
        server.delete(&server.names()[piece]);
        assert_eq!((contains(backend, 1).await, get(backend, 1).await), (Ok(None), Ok(None)));
        assert_eq!(backend.scan(Cursor::default()).await.unwrap().listings, []);
        put(backend, 1, SPLIT).await.unwrap();
        assert_eq!(get(backend, 1).await, Ok(Some(SPLIT)));
        assert_eq!(lifetimes(&server), [-1; 4]);
    }
}

#[tokio::test]
async fn only_a_whole_record_has_a_header_and_no_payload_is_read_for_it() {
    let server = Valkey::start();
    let backend = &*open(&server, json!({})).await;
    backend.put(vec![record(1, 7, SPLIT), record(2, 8, SPLIT)]).await;
    server.delete(server.names().last().unwrap());
    server.on_each::<()>("ACL SETUSER default -get");
    let listing = Listing { key: key(1), header: record(1, 7, 1).header, len: SPLIT };
    assert!(backend.info().gives_headers);
    let listings = backend.headers(vec![key(1), key(2), key(3)]).await;
    assert_eq!(listings, [Ok(Some(listing)), Ok(None), Ok(None)]);
}

#[tokio::test]
async fn a_foreign_value_damages_only_its_key_and_can_be_replaced() {
    let server = Valkey::start();
    let backend = &*open(&server, json!({})).await;
    server.write(&head(1), b"kvrk, but not a head at all");
    server.on_node::<()>(0, &format!("LPUSH {} item", head(2)));
    put(backend, 3, 10).await.unwrap();
    let found = backend.contains(vec![key(1), key(2), key(3)]).await.into_iter();
    let found: Vec<_> = found.map(|len| len.map_err(|error| error.kind())).collect();
    assert_eq!(found, [Err(ErrorKind::Damaged), Err(ErrorKind::Damaged), Ok(Some(10))]);
    assert_eq!(backend.scan(Cursor::default()).await.unwrap().listings.len(), 1);
    for number in [1, 2] {
        assert_eq!(get(backend, number).await.unwrap_err().kind(), ErrorKind::Damaged);
        put(backend, number, SPLIT).await.unwrap();
        assert_eq!(get(backend, number).await, Ok(Some(SPLIT)));
    }
    server.write(&server.names()[1], b"short");
    assert_eq!(get(backend, 1).await.unwrap_err().kind(), ErrorKind::Damaged);
}

#[tokio::test(flavor = "multi_thread")]
async fn rival_writers_leave_one_whole_record_and_no_stray_piece() {
    let (server, mut writers) = (Valkey::start(), JoinSet::new());
    for version in 0..4 {
        let backend = open(&server, json!({})).await;
        writers.spawn(async move {
            for len in [SPLIT, 10, 100_000, SPLIT].repeat(4) {
                assert_eq!(backend.put(vec![record(1, version, len)]).await, [Ok(())]);
                get(&*backend, 1).await.unwrap();
            }
        });
    }
    writers.join_all().await;
    let backend = &*open(&server, json!({})).await;
    assert_eq!((get(backend, 1).await, server.names().len()), (Ok(Some(SPLIT)), 4));
    assert_eq!(backend.remove(vec![key(1)]).await, [Ok(())]);
    assert_eq!(server.names(), [""; 0]);
}

#[tokio::test]
async fn pieces_whose_head_never_came_are_removed_or_else_expire() {
    let server = Valkey::start();
    let backend = &*open(&server, json!({})).await;
    server.on_each::<()>("ACL SETUSER default -persist");
    put(backend, 1, SPLIT).await.unwrap_err();
    assert_eq!(server.names(), [""; 0]);

    // Now it is left as by a writer that died.
    server.on_each::<()>("ACL SETUSER default -unlink");
    put(backend, 1, SPLIT).await.unwrap_err();
    let lifetimes = lifetimes(&server);
    assert!(lifetimes.len() == 3 && lifetimes.iter().all(|left| (1..=70_000).contains(left)));
    assert_eq!(contains(backend, 1).await, Ok(None));
}

#[tokio::test]
async fn every_piece_has_the_expiry_and_a_touch_renews_it() {
    const HOUR: i64 = 3_600_000;
    let server = Valkey::start();
    let backend = &*open(&server, json!({"expiry": "10h"})).await;
    let fresh =
        || lifetimes(&server).iter().filter(|left| (9 * HOUR..=10 * HOUR).contains(left)).count();
    assert_eq!(backend.info().expiry.unwrap().as_secs(), 36_000);
    put(backend, 1, SPLIT).await.unwrap();
    put(backend, 2, 10).await.unwrap();
    assert_eq!(fresh(), 5);
    for name in server.names() {
        server.on_node::<()>(0, &format!("PEXPIRE {name} {HOUR}"));
    }
    assert_eq!(backend.touch(vec![key(1), key(9)]).await, [Ok(()), Ok(())]);
    assert_eq!(fresh(), 4);
}

#[tokio::test]
async fn without_an_expiry_a_touch_counts_as_a_use_of_every_piece() {
    let server = Valkey::start();
    // With these, the server counts each use of a key.
    server
        .on_each::<()>("CONFIG SET maxmemory-policy allkeys-lfu lfu-log-factor 0 lfu-decay-time 0");
    let backend = &*open(&server, json!({})).await;
    put(backend, 1, SPLIT).await.unwrap();
    let uses = || -> Vec<u8> {
        server
            .names()
            .iter()
            .map(|name| server.on_node(0, &format!("OBJECT FREQ {name}")))
            .collect()
    };
    let before = uses();
    assert_eq!(backend.touch(vec![key(1), key(9)]).await, [Ok(()), Ok(())]);
    assert_eq!(uses().iter().zip(before).filter(|(now, before)| *now > before).count(), 4);
}

#[tokio::test]
async fn a_full_server_is_full_and_still_reads_and_removes() {
    let server = Valkey::start();
    put(&*open(&server, json!({})).await, 1, SPLIT).await.unwrap();
    server.on_each::<()>("CONFIG SET maxmemory 1");
    let backend = &*open(&server, json!({})).await;
    assert!(backend.info().notices[0].contains("noeviction"));
    for len in [10, SPLIT] {
        assert_eq!(put(backend, 2, len).await.unwrap_err().kind(), ErrorKind::Full);
    }
    assert_eq!(
        (contains(backend, 1).await, get(backend, 1).await),
        (Ok(Some(SPLIT)), Ok(Some(SPLIT)))
    );
    assert_eq!(backend.remove(vec![key(1)]).await, [Ok(())]);
    assert_eq!(server.names(), [""; 0]);
}

#[tokio::test]
async fn a_write_that_is_evicted_midway_fails_and_leaves_nothing() {
    let server = Valkey::start();
    // Only pieces that wait for their head have an expiry, so only they can be evicted.
    server.on_each::<()>("CONFIG SET maxmemory 12mb maxmemory-policy volatile-lru");
    let backend = &*open(&server, json!({})).await;
    let (mut stored, mut evicted) = (0, 0);
    for number in 0..20 {
        let written = put(backend, number, 2 << 20).await;
        assert_eq!(contains(backend, number).await.unwrap().is_some(), written.is_ok());
        match written {
            Ok(()) => stored += 1,
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Full);
                assert!(!server.names().iter().any(|name| name.starts_with(&head(number))));
                evicted += usize::from(error.to_string().contains("evicted part of a chunk"));
            }
        }
    }
    assert!(stored > 0 && evicted > 0, "{stored} stored, {evicted} evicted");
}

#[tokio::test]
async fn a_purge_takes_only_its_own_names_from_every_node() {
    let server = Valkey::cluster();
    let (prefix, odd) = ("[k]*\\", KeyFilter { mask: 1, bits: 1 });
    let backend = &*open(&server, json!({"prefix": prefix})).await;
    put(&*open(&server, json!({"prefix": "k*"})).await, 1, 10).await.unwrap();
    let own = format!("{prefix}v1:{{{}}}", key(1));
    for name in [format!("{own}:notes"), format!("{own}:1:1"), own.replace("v1", "v2")] {
        server.write(&name, b"foreign");
    }
    put(backend, 2, SPLIT).await.unwrap();
    let spared = server.names();
    for number in (1..40).step_by(2) {
        put(backend, number, 70_000).await.unwrap();
    }
    server.delete(&own);
    let (mut count, mut next) = (0, Some(Cursor::default()));
    while let Some(cursor) = next {
        let purged = backend.purge(odd, cursor).await.unwrap();
        (count, next) = (count + purged.count, purged.next);
    }
    assert_eq!((count, server.names()), (19, spared));
}
