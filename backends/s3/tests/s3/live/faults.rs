//! A store that throttles, stalls, breaks off, refuses or stops.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use kvrack_backend::{Buffer, ErrorKind, Memory};
use kvrack_test_servers::Fault;

use super::*;

async fn hasty(minio: &Minio, proxy: &Proxy) -> Arc<dyn Backend> {
    let mut settings = settings(minio.options_at(proxy.port()));
    (settings.timeout, settings.options["part_size"]) = (Duration::from_millis(500), json!("1GiB"));
    S3Factory.open(&settings).await.unwrap()
}

#[tokio::test]
async fn throttling_and_conflicts_are_retried_within_bounds() {
    let ((_minio, proxy, s3), small) = (proxied().await, record(1, 1000));
    for fault in [Fault::SlowDown, Fault::Refuse(409, "ConditionalRequestConflict")] {
        proxy.reset_counts();
        ["PUT ", "HEAD ", "GET "].iter().for_each(|method| proxy.fail_some(fault, method, 2));
        put(&*s3, &small).await.unwrap();
        assert_eq!(s3.contains(vec![small.key]).await, [Ok(Some(1000))]);
        assert_eq!(finds(&*s3, &small).await, Ok(true));
        assert_eq!(["PUT", "HEAD", "GET"].map(|method| proxy.count(method)), [3; 3]);
    }
    for (fault, attempts) in [(Fault::SlowDown, 8), (Fault::Refuse(403, "AccessDenied"), 1)] {
        proxy.heal();
        proxy.reset_counts();
        proxy.fail(fault);
        let error = finds(&*s3, &small).await.unwrap_err();
        assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Io, attempts > 1));
        assert_eq!(proxy.count("GET"), attempts);
    }
}

#[tokio::test]
async fn a_cut_or_stalled_body_is_read_again() {
    let (_minio, proxy, s3) = proxied().await;
    for record in [record(1, 1000), record(2, LARGE)] {
        put(&*s3, &record).await.unwrap();
        for fault in [Fault::CutBody, Fault::StallBody] {
            proxy.fail_some(fault, "GET ", 1);
            assert_eq!(finds(&*s3, &record).await, Ok(true));
        }
        proxy.fail(Fault::CutBody);
        assert_eq!(finds(&*s3, &record).await.unwrap_err().kind(), ErrorKind::Io);
        proxy.heal();
    }
}

#[tokio::test]
async fn a_slow_answer_to_an_upload_is_no_stall() {
    let (_minio, proxy, s3) = proxied().await;
    // Twice the longest grace that a stalled body gets.
    proxy.delay(Duration::from_secs(6));
    assert_eq!((put(&*s3, &record(1, 1000)).await, proxy.count("PUT")), (Ok(()), 1));
}

#[tokio::test]
async fn a_wrong_range_is_refused() {
    let ((_minio, proxy, s3), large) = (proxied().await, record(1, LARGE));
    put(&*s3, &large).await.unwrap();
    for (from, to) in [("bytes 0-", "bytes 1-"), ("Content-Range", "X-Gone"), ("ETag", "X-Gone")] {
        proxy.fail(Fault::Rewrite(from, to));
        let error = finds(&*s3, &large).await.unwrap_err();
        assert!(error.to_string().contains("part_size"), "{error}");
        proxy.heal();
    }
}

/// Memory whose handles can be counted.
struct Counted(Arc<Buffer>);

// SAFETY: it is the span of a sealed buffer, which it keeps alive.
unsafe impl Memory for Counted {
    fn span(&self) -> NonNull<[u8]> {
        self.0.span()
    }

    fn payload_len(&self) -> usize {
        self.0.len()
    }
}

#[tokio::test]
async fn every_call_ends_in_a_stall_and_lets_go_of_its_buffer() {
    let ((minio, proxy, patient), small) = (proxied().await, record(1, 1000));
    let s3 = hasty(&minio, &proxy).await;
    put(&*patient, &small).await.unwrap();
    proxy.fail(Fault::StallBody);
    assert_eq!(finds(&*s3, &small).await.unwrap_err().kind(), ErrorKind::Timeout);

    proxy.heal();
    proxy.fail(Fault::Hold);
    // More than the sockets hold.
    let memory = Arc::new(record(1, 32 << 20).payload);
    let large = Record { payload: Buffer::new(Counted(memory.clone())), ..small };
    let (put, contains, remove, scan) = tokio::join!(
        s3.put(vec![large]),
        s3.contains(vec![key(1)]),
        s3.remove(vec![key(2), key(3)]),
        s3.scan(Cursor::default()),
    );
    for error in [
        put[0].as_ref().err(),
        contains[0].as_ref().err(),
        remove[1].as_ref().err(),
        scan.as_ref().err(),
    ] {
        assert_eq!(error.unwrap().kind(), ErrorKind::Timeout);
    }
    assert_eq!(Arc::strong_count(&memory), 1);
}

#[tokio::test]
async fn a_failed_multipart_upload_is_aborted() {
    let ((minio, proxy, s3), large) = (proxied().await, record(1, LARGE));
    let (part, completion) =
        ("partNumber=2".to_owned(), format!("POST /kvrack/{}?uploadId", name(1)));
    for (fault, pattern) in
        [(Fault::Refuse(400, "BadDigest"), part), (Fault::Refuse(200, "InternalError"), completion)]
    {
        proxy.reset_counts();
        proxy.fail_some(fault, &pattern, usize::MAX);
        assert_eq!(put(&*s3, &large).await.unwrap_err().kind(), ErrorKind::Io);
        assert_eq!((proxy.count("DELETE"), minio.open_uploads(), minio.names().len()), (1, 0, 0));
        proxy.heal();
    }
}

#[tokio::test]
async fn a_store_that_rejects_checksums_works_with_when_required() {
    let minio = Minio::start();
    let proxy = Proxy::to(minio.port());
    proxy.fail(Fault::RejectChecksums);
    let options = minio.options_at(proxy.port());
    opening::refused(options.clone(), "set options.checksums to when_required").await;

    let s3 = open(with(options, "checksums", "when_required")).await;
    let keys = put_small(&*s3, 4).await;
    put(&*s3, &record(0, LARGE)).await.unwrap();
    assert_eq!(finds(&*s3, &record(0, LARGE)).await, Ok(true));
    proxy.reset_counts();
    for pair in keys.chunks(2) {
        assert_eq!(s3.remove(pair.to_vec()).await, [Ok(()), Ok(())]);
    }
    assert_eq!((proxy.count("POST"), proxy.count("DELETE"), minio.names().len()), (1, 4, 0));
    assert!(s3.info().notices[0].contains("DeleteObjects"));
}

#[tokio::test]
async fn lookups_go_out_together_and_past_stalled_payloads() {
    let (_minio, proxy, s3) = proxied().await;
    let keys: Vec<_> = (0..128).map(key).collect();
    proxy.fail_some(Fault::Hold, "PUT ", usize::MAX);
    proxy.fail_some(Fault::Hold, "GET ", usize::MAX);
    let reads = keys.iter().map(|&key| Read { key, into: BufferMut::zeroed(10) }).collect();
    let lookups = async {
        until(|| proxy.in_flight() == 128).await;
        assert_eq!(s3.contains(keys.clone()).await, vec![Ok(None); 128]);
        proxy.fail(Fault::Hold);
        let release = async {
            until(|| proxy.in_flight() == 192).await;
            proxy.heal();
        };
        tokio::join!(s3.contains(keys.clone()), release);
    };
    tokio::join!(put_small(&*s3, 128), s3.get(reads), lookups);
    assert_eq!(proxy.peak(), 192);
}

#[tokio::test]
async fn a_stopped_store_opens_fails_its_calls_and_comes_back() {
    let (mut minio, small) = (Minio::start(), record(1, 1000));
    let before = open(minio.options()).await;
    put(&*before, &small).await.unwrap();
    minio.stop();
    let backends = [before, open(minio.options()).await];
    for s3 in &backends {
        let error = s3.contains(vec![small.key]).await.remove(0).unwrap_err();
        assert!(error.is_retryable() && error.to_string().contains("cannot reach"), "{error}");
    }
    minio.restart();
    for s3 in &backends {
        assert_eq!(finds(&**s3, &small).await, Ok(true));
    }
}

#[tokio::test]
async fn a_deleted_bucket_fails_lookups_until_it_is_back() {
    let minio = Minio::start();
    let s3 = open(minio.options()).await;
    minio.delete_bucket();
    let error = look_up_until(&*s3, Result::is_err).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
    assert!(error.to_string().contains("the bucket does not exist"), "{error}");
    assert!(s3.contains(vec![key(1), key(2)]).await.iter().all(Result::is_err));
    minio.create_bucket();
    assert_eq!(look_up_until(&*s3, Result::is_ok).await, Ok(None));
}

#[tokio::test]
async fn misses_ask_for_the_bucket_at_most_once_a_second_and_believe_only_its_own_error() {
    let start = std::time::Instant::now();
    let (_minio, proxy, s3) = proxied().await;
    proxy.fail_some(Fault::Refuse(404, "NotFound"), "HEAD ", usize::MAX);
    let mut lookups = 0;
    // Each check ends with a listing here.
    while proxy.count("GET") < 2 {
        assert_eq!(s3.headers(vec![key(1)]).await, [Ok(None)]);
        assert!(start.elapsed() < PATIENT, "the bucket was not checked");
        lookups += 1;
    }
    assert!(proxy.count("HEAD") - lookups <= start.elapsed().as_secs() as usize);
}
