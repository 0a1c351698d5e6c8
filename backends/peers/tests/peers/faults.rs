//! Strangers get nothing, and a member that fails costs only its own records.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use kvrack_backend::Backend;
use kvrack_lock::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::rig::*;

const LEN: usize = 1 << 20;

async fn reader(options: Value, seconds: u64) -> Arc<dyn Backend> {
    let mut settings = settings(options);
    settings.timeout = Duration::from_secs(seconds);
    open(&settings, Arc::default()).await
}

/// Passes connections on to a holder.
#[derive(Default)]
struct Relay {
    /// How many more of the holder's bytes it passes.
    budget: AtomicUsize,
    /// It hangs up on a connection that has carried more bytes than this.
    connection_limit: Mutex<Option<usize>>,
    /// All that it has passed.
    seen: Mutex<Vec<u8>>,
}

impl Relay {
    /// Past its budget it hangs up if it `cuts`, and otherwise waits for more.
    async fn start(holder: String, cuts: bool) -> (Arc<Self>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Arc::new(Self { budget: usize::MAX.into(), ..Self::default() });
        let started = (relay.clone(), listener.local_addr().unwrap().to_string());
        tokio::spawn(async move {
            while let Ok((reader, _)) = listener.accept().await {
                tokio::spawn(relay.clone().pass(
                    reader,
                    TcpStream::connect(&holder).await.unwrap(),
                    cuts,
                ));
            }
        });
        started
    }

    async fn pass(
        self: Arc<Self>,
        mut reader: TcpStream,
        mut holder: TcpStream,
        cuts: bool,
    ) -> io::Result<()> {
        let ((mut requests, mut to_reader), (mut answers, mut to_holder)) =
            (reader.split(), holder.split());
        let answer = async {
            let (mut buffer, mut carried) = (vec![0; 64 << 10], 0);
            while let count @ 1.. = answers.read(&mut buffer).await? {
                carried += count;
                if self.connection_limit.lock().is_some_and(|limit| carried > limit) {
                    return Ok(());
                }
                while self.budget.load(Relaxed) < count {
                    if cuts {
                        return Ok(());
                    }
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                self.budget.fetch_sub(count, Relaxed);
                self.seen.lock().extend(&buffer[..count]);
                to_reader.write_all(&buffer[..count]).await?;
            }
            Ok(())
        };
        // A reader that has left is not noticed, as if its host were frozen too.
        let ask = async {
            let _ = io::copy(&mut requests, &mut to_holder).await;
            std::future::pending().await
        };
        tokio::select! { ended = answer => ended, ended = ask => ended }
    }
}

#[tokio::test]
async fn a_host_with_another_secret_or_mode_gets_nothing_and_is_told_why() {
    for tls in [true, false] {
        let (holder, address) = serve(Holder::of([1], LEN), tls).await;
        for (options, said) in [
            (
                json!({"members": address, "tls": tls, "secret_file": "other"}),
                "it has another secret",
            ),
            (json!({"members": address, "tls": !tls}), "the same `tls`"),
        ] {
            let stranger = reader(options, 200).await;
            assert_eq!(read(&*stranger, [1], LEN).await.len(), 0);
            let notices = stranger.info().notices.concat();
            assert!(notices.contains(said) && notices.contains(&address), "{notices}");
        }
        assert_eq!(metric(&*holder, "served_chunks_total"), 0.0);
        assert_eq!(
            read(&*reader(json!({"members": address, "tls": tls}), 200).await, [1, 2], LEN).await,
            [1]
        );
    }
}

#[tokio::test]
async fn a_request_without_the_secret_or_past_a_limit_is_refused_even_without_tls() {
    let (holder, address) = serve(Holder::of([1], LEN), false).await;
    let post = |path: &str, header: &str, len: usize| {
        format!(
            "POST {path} HTTP/1.1\r\n{header}content-length: {len}\r\n\r\n{}",
            "\x01".repeat(len)
        )
    };
    let forged = format!("authorization: {}\r\n", "0".repeat(64));
    for (request, status) in [
        (post("/v1/records", "", 32), "401"),
        (post("/v1/hello", "", 16) + &post("/v1/records", &forged, 64), "401"),
        (post("/v1/hello", "", 17), "400"),
        (post("/v2/hello", "", 16), "404"),
        (post("/v1/hello", &format!("x: {}\r\n", "x".repeat(9000)), 16), "431"),
    ] {
        let (mut stream, mut answer) = (TcpStream::connect(&address).await.unwrap(), Vec::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        let _ = stream.read_to_end(&mut answer).await;
        let answer = String::from_utf8_lossy(&answer);
        assert!(answer.contains(&format!("HTTP/1.1 {status}")), "{answer}");
    }
    eventually(async || metric(&*holder, "refused_connections_total") == 5.0).await;
    assert_eq!(metric(&*holder, "served_chunks_total"), 0.0);
}

#[tokio::test]
async fn only_tls_hides_the_payloads() {
    for tls in [true, false] {
        let (_holder, address) = serve(Holder::of([7], LEN), tls).await;
        let (relay, address) = Relay::start(address, true).await;
        assert_eq!(
            read(&*reader(json!({"members": address, "tls": tls}), 200).await, [7], LEN).await,
            [7]
        );
        assert_eq!(relay.seen.lock().windows(32).any(|it| it == [7; 32]), !tls);
    }
}

#[tokio::test]
async fn a_member_that_answers_lookups_and_breaks_off_reads_is_not_chosen_for_the_second_try() {
    let (_failing, failing) = serve(Holder::of(1..=16, LEN), true).await;
    let (_sound, sound) = serve(Holder::of(1..=16, LEN), true).await;
    let (relay, failing) = Relay::start(failing, true).await;
    let reader = reader(json!({"members": [failing, sound]}), 200).await;
    eventually(async || {
        read(&*reader, 1..=16, LEN).await;
        let found = reader.contains((1..=16).map(key).collect()).await;
        found.iter().all(|it| *it == Ok(Some(LEN))) && relay.seen.lock().len() > LEN
    })
    .await;

    *relay.connection_limit.lock() = Some(LEN / 2);
    assert_eq!(read(&*reader, 1..=16, LEN).await, Vec::from_iter(1..=16));
    assert!(metric(&*reader, "failed_requests_total") >= 1.0);
}

#[tokio::test]
async fn a_member_that_breaks_off_or_stalls_costs_only_its_own_records_until_it_is_back() {
    for cuts in [true, false] {
        let host = Holder::of(1..=40, LEN);
        let mut own = settings(json!({}));
        own.options["members"] = own.options["listen"].clone();
        own.timeout = Duration::from_secs(10);
        let (_failing, (_sound, sound)) =
            (open(&own, host.clone()).await, serve(Holder::of(40..=41, LEN), true).await);
        let (relay, failing) =
            Relay::start(own.options["listen"].as_str().unwrap().into(), cuts).await;
        let reader = reader(json!({"members": [failing, sound]}), 20).await;
        eventually(async || read(&*reader, 1..=41, LEN).await.len() == 41).await;

        relay.budget.store(2 * LEN + LEN / 2, Relaxed);
        assert_eq!(read(&*reader, 1..=41, LEN).await, [1, 2, 40, 41]);
        assert_eq!(metric(&*reader, "unreachable_members"), 1.0);
        // The holder does not wait for a reader that takes nothing.
        eventually(async || Arc::strong_count(&host.leases) == 1).await;
        relay.budget.store(usize::MAX, Relaxed);
        eventually(async || read(&*reader, 1..=41, LEN).await.len() == 41).await;
        assert_eq!(reader.info().notices, [""; 0]);
    }
}

#[tokio::test]
async fn a_member_that_restarts_is_used_at_once_and_copies_are_read_from_all_their_holders() {
    let [one, other] = [address(), address()];
    let start = async |address| {
        open(&settings(json!({"listen": address, "members": address})), Holder::of(1..=16, LEN))
            .await
    };
    let (first, second) = (start(&one).await, start(&other).await);
    let reader =
        reader(json!({"members": [&one, &other.replace("127.0.0.1", "localhost")]}), 200).await;
    assert_eq!(read(&*reader, 1..=16, LEN).await.len(), 16);
    assert_eq!([&first, &second].map(|it| metric(&**it, "served_chunks_total")), [8.0; 2]);

    first.close().await.unwrap();
    assert_eq!(read(&*reader, 1..=16, LEN).await.len(), 16);
    second.close().await.unwrap();
    assert_eq!(read(&*reader, 1..=16, LEN).await.len(), 0);
    let _second = start(&other).await;
    assert_eq!(read(&*reader, 1..=16, LEN).await.len(), 16);
}

#[tokio::test]
async fn a_holder_that_is_slow_with_one_record_serves_the_others_and_stays_in_use() {
    let (host, address) = (Holder::of(1..=3, LEN), address());
    *host.hanging.lock() = Some(key(2));
    let mut own = settings(json!({"listen": address, "members": address}));
    own.timeout = Duration::from_secs(5);
    let (_holder, reader) =
        (open(&own, host).await, reader(json!({"members": address}), 200).await);
    assert_eq!(read(&*reader, 1..=3, LEN).await, [1, 3]);
    assert_eq!(metric(&*reader, "failed_requests_total"), 0.0);
}
