//! One host of a fleet: a sandbox whose config has a `cpu` tier over a shared one.

use std::fs::{self, File};

use kvrack::{Config, Manager};
use serde_json::{Value, json};

use crate::{
    rig::Process,
    sandbox::{Run, Sandbox, request},
};

pub(crate) const REPLAY: &str = "replay trace --config kv.yaml --chunk-bytes 40000 --json";
/// The chunks of [`trace`], and how many of them differ.
pub(crate) const CHUNKS: u64 = 24;
pub(crate) const DISTINCT: u64 = 16;

/// Requests that all start with `first`, and so share nothing with those of another.
pub(crate) fn trace(first: u64) -> String {
    let prompts =
        [vec![1, 2, 3, 4, 5, 6, 7], vec![1, 2, 8, 9, 10, 11, 12], vec![1, 2, 8, 9, 13, 14, 15]];
    prompts.map(|ids| request([first].into_iter().chain(ids))).concat()
}

/// `object` with `keys` added or replaced.
pub(crate) fn with(mut object: Value, keys: Value) -> Value {
    object.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    object
}

/// A host with nothing in its own tier. Its lookups and loads are patient.
pub(crate) fn host(tier: Value) -> Sandbox {
    let shared = with(json!({"name": "shared", "lookup_timeout": "1500ms", "timeout": "1m"}), tier);
    let config = json!({
        "state_dir": "state",
        "server": {"socket": "kv.sock"},
        "pool": {"staging": "16MiB"},
        "tiers": [{"type": "cpu", "capacity": "16MiB"}, shared],
    });
    let sandbox = Sandbox::new();
    sandbox.write("kv.yaml", config.to_string());
    sandbox.write("trace", trace(0));
    sandbox
}

/// The host's manager, in this process.
pub(crate) async fn open(host: &Sandbox) -> Manager {
    let config = Config::load_with(Some(&host.path("kv.yaml")), [("", ""); 0]).unwrap();
    kvrack::builder(config).open().await.unwrap()
}

/// Asserts that no command shows any of `secrets` in its most verbose log, and that `check --probe`
/// and `replay` end with `status`. Where they succeed, `serve` and `status` are tried too.
pub(crate) fn keeps_secrets(host: &Sandbox, secrets: &[&str], status: i32) {
    let command = |args: &str| {
        let mut command = host.command(args);
        command.env("KVRACK_LOG", "trace");
        command
    };
    let run = |args| Run::of(&mut command(args));
    let mut runs = Vec::from(["check kv.yaml", "check kv.yaml --json"].map(run));
    runs.extend(["check kv.yaml --probe", REPLAY].map(|args| run(args).ends(status, &[])));
    let mut said = String::new();
    if status == 0 {
        let log = File::create(host.path("log")).unwrap();
        let server = Process::start(command("serve -c kv.yaml").stderr(log), "ready");
        runs.extend(["status -c kv.yaml", "status -c kv.yaml --json"].map(|args| run(args).ok()));
        server.terminate();
        said = fs::read_to_string(host.path("log")).unwrap();
    }
    said.extend(runs.into_iter().flat_map(|run| [run.stdout, run.stderr]));
    let leak = said.lines().find(|line| secrets.iter().any(|secret| line.contains(secret)));
    assert_eq!(leak, None);
}

/// A replay that has served every request with no wrong byte.
#[derive(Debug)]
pub(crate) struct Replayed {
    pub(crate) hits: u64,
    /// What the report says of the shared tier.
    pub(crate) tier: Value,
}

impl Replayed {
    /// On a new host.
    #[track_caller]
    pub(crate) fn on(tier: Value) -> Self {
        Self::of(host(tier).run(REPLAY))
    }

    #[track_caller]
    pub(crate) fn of(run: Run) -> Self {
        let run = run.ok();
        let [_, _, hits, wrong] = run.counts();
        assert_eq!(wrong, 0);
        Self { hits, tier: run.json()["tiers"][1].take() }
    }

    /// Asserts the hits, and some counts of the shared tier.
    #[track_caller]
    pub(crate) fn has(&self, hits: u64, counts: Value) {
        assert_eq!((self.hits, with(self.tier.clone(), counts)), (hits, self.tier.clone()));
    }
}
