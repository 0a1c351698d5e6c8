//! A folder with a config and a socket, servers in it, and prompts whose bytes are known.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use kvrack::{Chain, Config, Manager, Namespace, Wait, mock::Mock};
use kvrack_server::{Report, Server, Socket};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const KVRACK: &str = env!("CARGO_BIN_EXE_kvrack");
pub(crate) const CHUNK: usize = 64 << 10;

pub(crate) struct Rig(TempDir);

impl Rig {
    /// A pool of 16 MiB, half of which is a `cpu` tier.
    pub(crate) fn new() -> Self {
        Self::with(json!({}))
    }

    pub(crate) fn with(keys: Value) -> Self {
        let rig = Self(tempfile::tempdir().unwrap());
        rig.write_config("kv.yaml", keys);
        rig
    }

    pub(crate) fn write_config(&self, name: &str, keys: Value) -> PathBuf {
        let mut config = json!({
            "state_dir": "state",
            "server": {"socket": "run/kv.sock"},
            "pool": {"staging": "8MiB"},
            "tiers": [{"type": "cpu", "capacity": "8MiB"}],
        });
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        fs::write(self.path(name), config.to_string()).unwrap();
        self.path(name)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.path("run/kv.sock")
    }

    /// A command line in this folder, which is also its home and where its default socket lies.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace().map(|it| if it == "kvrack" { KVRACK } else { it });
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(self.0.path()).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", self.0.path()).env("XDG_RUNTIME_DIR", self.0.path());
        command
    }

    /// What a command printed, given that it ends with `status`.
    #[track_caller]
    pub(crate) fn run(&self, line: &str, status: i32) -> String {
        let output = self.command(line).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{said}");
        said
    }

    pub(crate) fn serve(&self) -> Process {
        self.start("kvrack serve --config kv.yaml")
    }

    pub(crate) fn start(&self, line: &str) -> Process {
        Process::start(&mut self.command(line), "ready")
    }

    /// A server in this process, whose tiers may be of the type of `mock`.
    pub(crate) async fn server(&self, mock: &Mock) -> Server {
        let config = Config::load_with(Some(&self.path("kv.yaml")), [("", ""); 0]).unwrap();
        let socket = Socket::claim(&config.server).await.unwrap();
        let manager = kvrack::builder(config.clone()).backend(mock.clone()).open_early().await;
        Server::new(socket, manager.unwrap(), &config).unwrap()
    }

    pub(crate) async fn embed(&self, mock: &Mock) {
        tokio::spawn(self.server(mock).await.run(std::future::pending()));
    }

    pub(crate) async fn connect(&self) -> Manager {
        kvrack::connect(self.socket()).await.unwrap()
    }

    pub(crate) async fn until(&self, holds: impl Fn(&Report) -> bool) -> Report {
        let report = async || kvrack_server::inspect(self.socket()).await.ok().filter(&holds);
        eventually(report).await
    }
}

/// Asks until there is an answer. The deadline only ends a test that has failed.
pub(crate) async fn eventually<T>(mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let asking = async {
        loop {
            match ask().await {
                Some(answer) => return answer,
                None => tokio::task::yield_now().await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(30), asking).await.unwrap()
}

/// A child that is killed when this drops.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    /// Returns once it has printed `word`.
    pub(crate) fn start(command: &mut Command, word: &str) -> Self {
        let mut process =
            Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(process.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(word)), "{command:?} ended early");
        process
    }

    pub(crate) fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }

    pub(crate) fn terminate(mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Whether a test that needs a privilege can go on. CI must have them all.
pub(crate) fn privileged(has_it: bool, what: &str) -> bool {
    if !has_it {
        assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI lacks {what}");
        // The harness would swallow `eprintln!`.
        let note = format!("a test was skipped, for lack of {what}\n");
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    has_it
}

pub(crate) fn is_root() -> bool {
    privileged(rustix::process::geteuid().is_root(), "the right to act as another user")
}

pub(crate) fn prompt(model: &str, chunks: usize) -> Chain {
    Namespace::builder(model).chunk_tokens(1).build().unwrap().chain(&vec![1; chunks]).unwrap()
}

pub(crate) fn payload(chain: &Chain, index: usize, len: usize) -> Vec<u8> {
    chain.keys()[index].as_bytes().repeat(len / 32)
}

pub(crate) async fn put(client: &Manager, chain: &Chain, len: usize) -> usize {
    let chunks: Vec<_> = (0..chain.len()).map(|index| payload(chain, index, len)).collect();
    client.put(chain, &chunks, Wait::ForRoom).await.unwrap()
}

/// How many chunks load, each of which has to be right.
pub(crate) async fn get(client: &Manager, chain: &Chain) -> usize {
    let (mut load, mut loaded) = (client.lookup(chain).await.load(0..chain.len()), 0);
    while let Some(chunk) = load.next().await {
        assert!(chunk.bytes().unwrap() == payload(chain, loaded, chunk.len()));
        loaded += 1;
    }
    loaded
}

/// How many mappings and descriptors of a pool this process has.
pub(crate) fn pool_handles() -> usize {
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files =
        files.filter_map(|file| Some(fs::read_link(file.path()).ok()?.display().to_string()));
    let all: String = files.chain([fs::read_to_string("/proc/self/maps").unwrap()]).collect();
    all.matches("memfd:kvrack-pool").count()
}
