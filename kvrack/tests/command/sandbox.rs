//! A folder that is the command's home and working folder, and what a run in it gave.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A `cpu` tier too small for most traces, over a `disk` tier that holds them all.
const CONFIG: &str = "
pool: {staging: 16MiB}
tiers:
  - {type: cpu, capacity: 1MiB}
  - {type: disk, capacity: 64MiB, options: {path: chunks}}
";

pub(crate) struct Sandbox(TempDir);

impl Sandbox {
    /// A folder that holds only `kv.yaml`.
    pub(crate) fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        sandbox.write("kv.yaml", CONFIG);
        sandbox
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    pub(crate) fn list(&self, folder: &str) -> Vec<PathBuf> {
        fs::read_dir(self.path(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    /// The command with these space-separated arguments, and none of the caller's variables.
    pub(crate) fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvrack"));
        command.args(args.split_whitespace()).current_dir(self.0.path());
        command.env_clear().env("HOME", self.0.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn run(&self, args: &str) -> Run {
        Run::of(&mut self.command(args))
    }

    /// A run that dies if it allocates 512 MiB.
    pub(crate) fn run_capped(&self, args: &str) -> Run {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!("ulimit -d 524288 && exec \"$0\" {args}")]);
        command.arg(env!("CARGO_BIN_EXE_kvrack")).current_dir(self.0.path());
        // Each thread's stack counts, so the host's cores must not decide how many there are.
        command.env_clear().env("HOME", self.0.path()).env("TOKIO_WORKER_THREADS", "2");
        Run::of(&mut command)
    }

    /// Replays `trace` through `kv.yaml`, in chunks of 4 KiB.
    pub(crate) fn replay(&self, trace: impl AsRef<[u8]>) -> Run {
        self.write("trace.jsonl", trace);
        self.run("replay trace.jsonl --config kv.yaml --chunk-bytes 4096 --json")
    }
}

/// A line of a trace, whose full chunks have these ids.
pub(crate) fn request(ids: impl IntoIterator<Item = u64>) -> String {
    let ids: Vec<u64> = ids.into_iter().collect();
    let tokens = ids.len() * 512;
    json!({"timestamp": 0, "input_length": tokens, "output_length": 1, "hash_ids": ids}).to_string()
        + "\n"
}

#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for Run {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: status.code(), stdout: text(stdout), stderr: text(stderr) }
    }
}

impl Run {
    pub(crate) fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Asserts the exit status, and that standard error says each of `parts`.
    #[track_caller]
    pub(crate) fn ends(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        assert!(parts.iter().all(|part| self.stderr.contains(part)), "{parts:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        self.ends(0, &[])
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// A replay's requests, chunks, hit chunks and wrong chunks.
    #[track_caller]
    pub(crate) fn counts(&self) -> [u64; 4] {
        let report = self.json();
        ["requests", "chunks", "hit_chunks", "wrong_chunks"]
            .map(|key| report[key].as_u64().unwrap())
    }
}
