//! What is stored, under which names, and what is left alone.

use futures_util::future::join_all;
use kvrack_backend::{ErrorKind, KeyFilter};
use kvrack_s3::Baseline;
use kvrack_test_servers::Fault;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms() {
    let minio = Minio::start();
    kvrack_conformance::run(&S3Factory, &settings(minio.options())).await.assert_passed();
    assert_eq!(minio.names(), [""; 0]);
}

#[tokio::test]
async fn names_are_as_documented_under_any_prefix() {
    let minio = Minio::start();
    let key = Key::new(std::array::from_fn(|index| index as u8));
    for prefix in ["prod", "prod/", "ü &+%?/<a>"] {
        let s3 = open(with(minio.options(), "prefix", prefix)).await;
        put(&*s3, &Record { key, ..record(1, 10) }).await.unwrap();
        assert_eq!(minio.names(), [format!("{}/v1/09/{key}", prefix.trim_end_matches('/'))]);
        assert_eq!(scan(&*s3).await.0, [key]);
        assert_eq!(s3.remove(vec![key, super::key(2)]).await, [Ok(()), Ok(())]);
    }
    assert_eq!(minio.names(), [""; 0]);
}

/// Counts round trips and not the time, which in a debug build is mostly the SDK's and MinIO's.
#[tokio::test(flavor = "multi_thread")]
async fn the_round_trips_of_600_lookups_take_a_quarter_of_the_default_deadline() {
    const ROUND_TRIP: Duration = Duration::from_millis(25);
    let (_minio, proxy, s3) = proxied().await;
    let keys: Vec<_> = put_small(&*s3, 20).await.into_iter().cycle().take(600).collect();
    proxy.delay(ROUND_TRIP);
    proxy.fail(Fault::Hold);
    let calls = keys.chunks(s3.info().max_batch).map(|batch| s3.headers(batch.to_vec()));
    let release = async {
        let round_trips = || keys.len().div_ceil(proxy.in_flight().max(1)) as u32;
        until(|| ROUND_TRIP * round_trips() <= Duration::from_millis(250)).await;
        proxy.heal();
    };
    let (answers, ()) = tokio::join!(join_all(calls), release);
    assert!(answers.iter().flatten().all(|answer| matches!(answer, Ok(Some(_)))));
    assert_eq!((proxy.count("HEAD"), proxy.count("GET")), (600, 0));
}

#[tokio::test]
async fn headers_cost_one_head_each() {
    let ((_minio, proxy, s3), large) = (proxied().await, record(1, LARGE));
    put(&*s3, &large).await.unwrap();
    let listing = Listing { key: large.key, header: large.header, len: LARGE };
    assert!(s3.info().gives_headers);
    assert_eq!(s3.headers(vec![key(1), key(2)]).await, [Ok(Some(listing)), Ok(None)]);
    assert_eq!(proxy.count("HEAD"), 2);
}

#[tokio::test]
async fn the_store_id_names_the_place_and_nothing_else() {
    let minio = Minio::start();
    let id = async |options, prefix| open(with(options, "prefix", prefix)).await.info().store_id;
    let expected = Some(format!("s3://kvrack/prod/ at http://127.0.0.1:{}", minio.port()));
    assert_eq!(id(minio.options(), "prod").await, expected);
    let tuned = with(minio.options_allowing(&["s3:*"]), "concurrency", 2);
    assert_eq!(id(tuned, "prod/").await, expected);
    assert_ne!(id(minio.options(), "test").await, expected);
}

#[tokio::test]
async fn a_large_chunk_moves_as_parallel_parts_and_ranges() {
    let ((_minio, proxy, s3), large) = (proxied().await, record(1, LARGE));
    let three_at_once = || async {
        until(|| proxy.in_flight() == 3).await;
        proxy.heal();
    };
    proxy.fail_some(Fault::Hold, "partNumber=", 3);
    assert_eq!(tokio::join!(put(&*s3, &large), three_at_once()).0, Ok(()));
    proxy.fail_some(Fault::Hold, "range: bytes=", 3);
    assert_eq!(tokio::join!(finds(&*s3, &large), three_at_once()).0, Ok(true));
    assert_eq!(["POST", "PUT", "GET"].map(|method| proxy.count(method)), [2, 3, 3]);

    assert_eq!(finds_in(&*s3, &large, 4 * PART).await, Ok(true));
    assert_eq!(finds_in(&*s3, &large, LARGE - 1).await.unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(finds(&*s3, &record(2, LARGE)).await, Ok(false));
    for len in [1, PART, 2 * PART] {
        put(&*s3, &record(1, len)).await.unwrap();
        assert_eq!(finds_in(&*s3, &record(1, len), LARGE).await, Ok(true));
    }
}

#[tokio::test]
async fn an_object_that_is_replaced_between_ranges_is_never_mixed() {
    let ((_minio, proxy, s3), old) = (proxied().await, record(1, PART + 100));
    // Only the ETag tells them apart.
    let new = Record { payload: record(2, PART + 100).payload, ..old.clone() };
    put(&*s3, &old).await.unwrap();
    proxy.fail_some(Fault::Hold, &format!("bytes={PART}-"), 1);
    let replace = async {
        until(|| proxy.count("GET") >= 2 && proxy.in_flight() == 1).await;
        put(&*s3, &new).await.unwrap();
        proxy.heal();
    };
    assert_eq!(tokio::join!(finds(&*s3, &new), replace).0, Ok(true));
}

#[tokio::test]
async fn a_foreign_object_is_damaged_and_can_be_replaced() {
    let minio = Minio::start();
    let s3 = open(minio.options()).await;
    for (bytes, len) in [("foreign", 100), ("", 100), ("foreign", LARGE), ("", LARGE)] {
        let ours = record(1, len);
        minio.write(&name(1), bytes);
        let lookup = s3.contains(vec![ours.key]).await.remove(0);
        assert_eq!(lookup.unwrap_err().kind(), ErrorKind::Damaged);
        assert_eq!(finds(&*s3, &ours).await.unwrap_err().kind(), ErrorKind::Damaged);
        assert_eq!(scan(&*s3).await.0, []);
        put(&*s3, &ours).await.unwrap();
        assert_eq!(finds(&*s3, &ours).await, Ok(true));
    }
}

#[tokio::test]
async fn a_purge_follows_short_pages_reads_nothing_and_spares_other_names() {
    let (minio, proxy, s3) = proxied().await;
    let keys = put_small(&*s3, 8).await;
    // They fill a page, which then has no key.
    let others = ["v1/00/0", "v1/00/00", "v1/00/000"].map(String::from).into_iter();
    let others: Vec<_> =
        others.chain([format!("v1/ff/{}", key(1)), format!("z/{}", name(1))]).collect();
    others.iter().for_each(|name| minio.write(name, "foreign"));
    proxy.fail(Fault::ShortPages(3));
    assert_eq!(scan(&*s3).await, (keys, 4));

    let odd = KeyFilter { mask: 1, bits: 1 };
    for (filter, left) in [(odd, vec![0, 2, 4, 6]), (KeyFilter { mask: 0, bits: 0 }, vec![])] {
        proxy.reset_counts();
        let (mut count, mut steps, mut next) = (0, 0, Some(Cursor::default()));
        while let Some(cursor) = next {
            let step = s3.purge(filter, cursor).await.unwrap();
            (count, steps, next) = (count + step.count, steps + 1, step.next);
        }
        assert_eq!((count, proxy.count("GET"), proxy.count("HEAD")), (4, steps, 0));
        let mut expected: Vec<_> = left.into_iter().map(name).chain(others.clone()).collect();
        expected.sort();
        assert_eq!(minio.names(), expected);
    }
}

#[tokio::test]
async fn a_step_of_a_purge_is_one_batch() {
    let minio = Minio::start();
    let s3 = open(minio.options()).await;
    put_small(&*s3, 130).await;
    let step = s3.purge(KeyFilter { mask: 0, bits: 0 }, Cursor::default()).await.unwrap();
    assert_eq!((step.count, step.next.is_some()), (s3.info().max_batch as u64, true));
}

#[tokio::test]
async fn the_baseline_makes_a_round_trip_under_the_prefix() {
    let minio = Minio::start();
    let bare = Baseline::open(&settings(with(minio.options(), "prefix", "p"))).await.unwrap();
    let mut read = [0; 3];
    bare.put("one", vec![1, 2, 3].into()).await.unwrap();
    bare.get("one", &mut read).await.unwrap();
    assert_eq!((read, minio.names()), ([1, 2, 3], vec!["p/one".to_owned()]));
    bare.remove("one").await.unwrap();
    assert_eq!(minio.names(), [""; 0]);
}
