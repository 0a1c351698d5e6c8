//! The status page, in a real browser.

use std::{io::Write, process::Stdio};

use kvrack::mock::{Fault, Mock, Op};
use kvrack_test_servers::free_port;
use serde_json::json;

use crate::{
    browser::Browser,
    rig::{CHUNK, Process, Rig, get, prompt, put},
};

const NO_LOOKUPS: &str = "0 of 0 looked up since the start – of those looked up, last 10 s";
const MARKUP: &str = "<img src=x onerror=alert(1)></td><b>&amp;";

async fn open(rig: &Rig) -> Browser {
    let address = rig.until(|_| true).await.server.http.unwrap();
    Browser::open(&format!("http://{address}/"))
}

#[tokio::test]
async fn its_figures_follow_a_replay() {
    let rig = Rig::new();
    let _server = rig.start("kvrack serve --config kv.yaml --http 127.0.0.1:0");
    let mut page = open(&rig).await;
    page.until("#state", |state| state == "ready");
    assert_eq!(page.text("#ratio"), NO_LOOKUPS);

    let mut replay = rig.command("kvrack replay - --socket run/kv.sock");
    let mut replay = Process(replay.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
    let mut trace = replay.0.stdin.take().unwrap();
    let request = json!({"timestamp": 0, "input_length": 2048, "hash_ids": [0, 1, 2, 3]});
    let mut ask = || writeln!(trace, "{request}").unwrap();
    (0..4).for_each(|_| ask());
    page.until("#ratio", |text| text.starts_with("6,144 of 8,192 looked up since the start"));
    let tier = "cpu cpu ready 256 KiB of 8 MiB · 3.1% full Chunks 4 Hits 12 Evicted 0 Queued 0 B";
    page.until("#tiers", |text| text.starts_with(tier));
    assert!(page.text("#models").ends_with("kvrack-replay 256 KiB 75.0% 6,144"));
    assert!(page.text("#tenants").ends_with("(no salt) 256 KiB 75.0% 6,144"));
    assert!(page.text("#clients").contains(&format!("pid {}", replay.0.id())));

    // From here on all is a hit and nothing is written, which the recent figures come to show.
    page.until(".half:has(#ratio)", |text| {
        ask();
        text.contains(" 100.0% of those looked up, last 10 s")
    });
    page.until("#throughput", |text| {
        ask();
        text.ends_with("iB/s loaded, last 10 s 0 B/s written to all tiers")
    });
    // A chart is 100 high, and the ratio's line has risen to its top.
    let line =
        page.evaluate("(it => [it.y, it.width > 0])(document.querySelector('.line').getBBox())");
    assert_eq!(line, json!([0, true]));
    assert!(page.complaints.is_empty(), "{:?}", page.complaints);
}

#[tokio::test(flavor = "multi_thread")]
async fn names_stay_text_and_a_failing_tier_shows_even_on_a_phone() {
    let tiers = json!([{"type": "cpu", "capacity": "8MiB"}, {"type": "flaky", "capacity": "8MiB"}]);
    let server = json!({"socket": "run/kv.sock", "http": "127.0.0.1:0"});
    let (rig, mock) = (Rig::with(json!({"server": server, "tiers": tiers})), Mock::new("flaky"));
    rig.embed(&mock).await;
    rig.until(|it| it.status.tiers[1].state == kvrack::TierState::Ready).await;
    let mut page = open(&rig).await;
    let phone = json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false});
    page.call("Emulation.setDeviceMetricsOverride", phone);

    for op in [Op::Put, Op::Get, Op::Contains] {
        mock.fail(op, Fault::Error);
    }
    let client = rig.connect().await;
    for model in [MARKUP, "a\u{202e}b\u{1b}", "__proto__", &"w".repeat(400)] {
        put(&client, &prompt(model, 1), CHUNK).await;
        drop(client.flush().await);
    }
    page.until("#models", |text| text.contains("wwww"));
    page.until("#state", |state| state == "degraded");
    let names =
        page.evaluate("[...document.querySelectorAll('#models b')].map(it => it.innerText).sort()");
    assert_eq!(names, json!([MARKUP, "__proto__", "a\\u{202e}b\\u{1b}", "w".repeat(400)]));
    assert_eq!(page.evaluate("document.images.length"), 0);

    let error = client.status().await.unwrap().recent_errors.pop().unwrap();
    page.until("#errors", |text| text.contains(&format!("{} flaky · last at", error.message)));
    page.until("#tiers", |text| text.contains("flaky flaky bypassed"));
    assert_eq!(page.evaluate("document.documentElement.scrollWidth <= innerWidth"), true);
    assert!(page.complaints.is_empty(), "{:?}", page.complaints);
}

#[tokio::test]
async fn it_opens_with_the_traffic_from_before_and_shows_pins_and_peers() {
    let rig = Rig::new();
    std::fs::write(rig.path("secret"), "s".repeat(64)).unwrap();
    let [own, absent] = [free_port(), free_port()].map(|port| format!("127.0.0.1:{port}"));
    let peers = json!({"listen": own, "secret_file": "secret", "members": [absent]});
    let tiers = json!([{"type": "cpu", "capacity": "8MiB"}, {"type": "peers", "options": peers}]);
    rig.write_config("kv.yaml", json!({"tiers": tiers}));
    let _server = rig.start("kvrack serve --config kv.yaml --http 127.0.0.1:0");
    let client = rig.connect().await;
    put(&client, &prompt("m", 2), CHUNK).await;
    client.pin(&prompt("m", 3), None).await.unwrap();
    assert_eq!(get(&client, &prompt("m", 2)).await, 2);
    client.close().await.unwrap();

    // Nothing happens from here on, so only the server's history can give the ratio a line.
    let mut page = open(&rig).await;
    page.until("#pins", |text| text.contains("tenant (no salt) 2 of 3"));
    assert_ne!(page.evaluate("document.querySelector('#ratio-chart .line').getAttribute('d')"), "");
    assert!(page.text("#models").ends_with("m 128 KiB 100.0% 2"));
    page.until("#peers", |text| text.starts_with("0 of 1 other hosts answer"));
    assert!(page.complaints.is_empty(), "{:?}", page.complaints);
}

#[tokio::test]
async fn it_says_when_the_server_is_away_and_when_it_has_restarted() {
    let (rig, port) = (Rig::new(), free_port());
    let serve = || rig.start(&format!("kvrack serve --config kv.yaml --http 127.0.0.1:{port}"));
    let server = serve();
    rig.connect().await.lookup(&prompt("m", 3)).await;
    let mut page = open(&rig).await;
    page.until("#ratio", |text| text.starts_with("0 of 3 looked up"));
    assert!(!page.text("#notice").contains("restarted"));

    drop(server);
    page.until("#state", |state| state == "away");
    assert!(page.text("#notice").starts_with("The server does not answer. These figures are from"));
    assert!(page.text(".stale #ratio").starts_with("0 of 3 looked up"));

    let _server = serve();
    page.until("#notice", |text| text.starts_with("The server restarted at"));
    assert_eq!(page.text("#ratio"), NO_LOOKUPS);
}
