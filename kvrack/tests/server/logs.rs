//! What a server and the other commands say on standard error.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    process::Stdio,
    sync::mpsc,
    time::Duration,
};

use kvrack::{
    Config, Manager, Scope,
    mock::{Fault, Mock, Op},
};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::rig::{Process, Rig, eventually, get, prompt, put};

/// A name that would forge a line, clear a terminal and turn text around.
const MODEL: &str = "a\n\"b\u{1b}[2J\u{9b}\u{202e}";

/// The log of a server whose one client clears a model and a tenant.
async fn log_of_a_run(variables: &str) -> String {
    let rig = Rig::new();
    let mut command = rig.command(&format!("env {variables} kvrack serve --config kv.yaml"));
    let server = Process::start(command.stderr(File::create(rig.path("log")).unwrap()), "ready");
    let client = rig.connect().await;
    client.clear(Scope::Model(MODEL.into())).await.unwrap();
    client.clear(Scope::Tenant("secret".into())).await.unwrap();
    assert!(server.terminate().success());
    let log = fs::read_to_string(rig.path("log")).unwrap();
    assert!(log.is_ascii() && !log.contains('\u{1b}') && !log.contains("secret"), "{log}");
    log
}

fn parse(log: &str) -> Vec<Value> {
    let parse = |line| {
        let mut line: Value = serde_json::from_str(line).unwrap();
        let time = line.as_object_mut().unwrap().remove("timestamp").unwrap();
        humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
        line
    };
    log.lines().map(parse).collect()
}

#[tokio::test]
async fn in_json_every_line_is_an_object_and_names_come_back_whole() {
    let lines = parse(&log_of_a_run("KVRACK_LOG=info KVRACK_LOG_FORMAT=JSON").await);
    let line = |message| lines.iter().find(|line| line["message"] == message).unwrap();
    assert_eq!(line("the server is ready")["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(line("a client has connected")["pid"], std::process::id());
    assert_eq!(line("clearing a model's chunks")["model"], MODEL);
}

#[tokio::test]
async fn as_text_a_log_is_one_line_with_its_time_and_only_from_the_level_that_is_set() {
    let log = log_of_a_run("KVRACK_LOG=info").await;
    let line = log.lines().find(|line| line.contains("INFO clearing a model's chunks")).unwrap();
    humantime::parse_rfc3339(line.split(' ').next().unwrap()).unwrap();
    assert!(line.contains(r#"model="a\n\"b"#), "{line}");
    assert!(!log_of_a_run("").await.contains("INFO"));
}

#[test]
fn a_failure_is_json_too_and_an_unknown_format_is_a_mistake() {
    let rig = Rig::new();
    let said = rig.run("env KVRACK_LOG_FORMAT=json kvrack status --bogus", 2);
    let error = json!({"level": "ERROR", "message": "unexpected argument '--bogus' found"});
    let lines = parse(&said);
    assert_eq!((&lines[0], &lines.last().unwrap()["level"]), (&error, &json!("INFO")));
    let said = rig.run("env KVRACK_LOG_FORMAT=xml kvrack check kv.yaml", 2);
    assert_eq!(said, "error: KVRACK_LOG_FORMAT: unknown format \"xml\"; use text or json\n");
}

#[tokio::test]
async fn a_log_that_is_not_read_stops_neither_the_cache_nor_its_exit_and_its_loss_is_counted() {
    const CLEARS: usize = 100;
    let rig = Rig::new();
    let line = "env KVRACK_LOG=info KVRACK_LOG_FORMAT=json kvrack serve --config kv.yaml";
    let mut server = Process::start(rig.command(line).stderr(Stdio::piped()), "ready");
    let (client, mut log) = (rig.connect().await, BufReader::new(server.0.stderr.take().unwrap()));
    // More than the pipe, the batch that is being written and the backlog hold together.
    let flood = async || {
        for _ in 0..CLEARS {
            let model = || Scope::Model("m".repeat(32 << 10));
            eventually(async || Some(client.clear(model()).await)).await.unwrap();
        }
    };
    flood().await;
    put(&client, &prompt("m", 2), 4096).await;
    assert_eq!(get(&client, &prompt("m", 2)).await, 2);

    let (mut lines, mut written, mut dropped) = ((&mut log).lines(), 0, 0);
    while written + dropped < CLEARS {
        let line = parse(&lines.next().unwrap().unwrap()).remove(0);
        let message = line["message"].as_str().unwrap();
        match message.split_once(" log lines were dropped") {
            Some((count, _)) => dropped += count.parse::<usize>().unwrap(),
            None => written += usize::from(message.starts_with("clearing")),
        }
    }
    assert!(dropped > 0 && written + dropped == CLEARS, "{written} and {dropped}");

    flood().await;
    assert!(server.terminate().success());
}

/// Hands over each line about the tier `moody`, and waits for leave to go on.
#[derive(Clone)]
struct Stalling(UnboundedSender<(String, mpsc::Sender<()>)>);

impl Write for Stalling {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let (text, (leave, given)) = (String::from_utf8_lossy(line), mpsc::channel());
        if text.contains("moody") && self.0.send((text.into(), leave)).is_ok() {
            let _ = given.recv_timeout(Duration::from_secs(30));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_program_whose_own_subscriber_stalls_on_a_tiers_news_can_still_look_up() {
    let (sender, mut lines) = unbounded_channel();
    tracing_subscriber::fmt().with_writer(move || Stalling(sender.clone())).init();
    let rig = Rig::with(json!({"tiers": [{"type": "moody"}]}));
    let mock = Mock::new("moody").persistent();
    let config = Config::load_with(Some(&rig.path("kv.yaml")), [("", ""); 0]).unwrap();
    let manager = Manager::builder(config).backend(mock.clone()).open().await.unwrap();
    mock.fail(Op::Put, Fault::Error);
    let storing = manager.clone();
    tokio::spawn(async move {
        for model in ["a", "b", "c"] {
            put(&storing, &prompt(model, 1), 4096).await;
            storing.flush().await.unwrap_err();
        }
    });
    for news in ["is bypassed until it heals", "is back"] {
        let (line, leave) = eventually(async || lines.recv().await).await;
        assert!(line.contains(news), "{line}");
        assert_eq!(manager.lookup(&prompt("d", 1)).await.chunks(), 0);
        mock.heal();
        leave.send(()).expect("the lookup waited for the subscriber");
    }
}
