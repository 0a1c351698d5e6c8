//! What a server and the other commands say on standard error.

use std::fs::{self, File};

use kvrack::Scope;
use serde_json::{Value, json};

use crate::rig::{Process, Rig};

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
