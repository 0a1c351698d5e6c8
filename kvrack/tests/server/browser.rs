//! One tab of headless Chromium, driven over a pair of pipes with its DevTools protocol.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Only ends a test that has failed.
const PATIENCE: Duration = Duration::from_secs(90);
/// Chromium reads commands from descriptor 3 and answers on 4.
const PIPES: &str = r#"exec "$@" 3<&0 4>&1 </dev/null >&2"#;
const FLAGS: [&str; 11] = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub(crate) struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    /// What the page has thrown, failed to load, or been refused by its security policy.
    pub(crate) complaints: Vec<Value>,
    home: TempDir,
}

impl Browser {
    pub(crate) fn open(url: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", PIPES, "sh", &chromium()]).args(FLAGS);
        command.arg(format!("--user-data-dir={}", home.path().display()));
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.env("HOME", home.path());
        command.envs(
            ["DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"].map(|it| (it, "disabled:")),
        );
        command.stderr(File::create(home.path().join("log")).unwrap());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();

        let texts = BufReader::new(process.stdout.take().unwrap()).split(0).map_while(Result::ok);
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            let mut parsed = texts.map(|text| serde_json::from_slice(&text).unwrap());
            parsed.try_for_each(|message| sender.send(message))
        });

        let mut browser = Self { process, messages, session: None, complaints: Vec::new(), home };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let tab = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", tab)["sessionId"].take());
        for domain in ["Log", "Runtime"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Page.navigate", json!({"url": url}));
        browser
    }

    pub(crate) fn call(&mut self, method: &str, params: Value) -> Value {
        let mut command = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        let pipe = self.process.stdin.as_mut().unwrap();
        pipe.write_all(format!("{command}\0").as_bytes()).unwrap();
        loop {
            let mut message = self.messages.recv_timeout(PATIENCE).expect("Chromium's answer");
            match message["method"].as_str() {
                Some("Log.entryAdded" | "Runtime.exceptionThrown") => self.complaints.push(message),
                Some(_) => {}
                None if message["error"].is_null() => return message["result"].take(),
                None => panic!("{method}: {message}"),
            }
        }
    }

    /// The value of an expression of JavaScript.
    pub(crate) fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true});
        let mut answer = self.call("Runtime.evaluate", params);
        assert!(answer["exceptionDetails"].is_null(), "{answer}");
        answer["result"]["value"].take()
    }

    /// The words that a reader sees in an element, with one space between them.
    pub(crate) fn text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!(
            "(it => it?.checkVisibility() ? it.innerText : '')(document.querySelector({selector:?}))"
        ));
        text.as_str().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Returns once the [`text`](Self::text) of an element is as wanted.
    #[track_caller]
    pub(crate) fn until(&mut self, selector: &str, mut holds: impl FnMut(&str) -> bool) {
        let start = Instant::now();
        loop {
            let text = self.text(selector);
            if holds(&text) {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "{selector} shows {text:?}: {:?}", self.complaints);
            thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Drop for Browser {
    /// Chromium quits when its pipe closes, and so also if the test's process dies.
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        while self.messages.recv_timeout(PATIENCE).is_ok() {}
        let _ = self.process.kill();
        let _ = self.process.wait();
        if thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.home.path().join("log")).unwrap_or_default());
        }
    }
}

/// Its program, which `scripts/browser-env` installs on first use.
fn chromium() -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/browser-env");
    let output = Command::new(script).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}
