//! Starts a server on loopback, and ends it with the test.

use std::{
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    net::{Ipv4Addr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

/// Becomes the server, and leaves behind a shell that kills their process group when its standard
/// input closes. The kernel closes that however the test ends.
const WATCH: &str = r#"exec 3<&0; (trap '' HUP; read -r _ <&3; kill -KILL 0) & exec "$@""#;

/// The folder of the servers' programs, which `scripts/servers-env` installs on first use.
pub fn programs() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/servers-env");
        let output = Command::new(script).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    })
}

/// A loopback port that is free now. It lies below those of outgoing connections, so that none of
/// them takes it while its server is stopped.
pub fn free_port() -> u16 {
    let mut ports =
        (0..1000).map(|turn| 12_000 + (RandomState::new().hash_one(turn) % 20_000) as u16);
    ports.find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).expect("a free port")
}

/// Calls `start` until it succeeds, a few times: a free port may be taken before the server has it.
pub(crate) fn retry<T>(mut start: impl FnMut() -> Result<T, String>) -> T {
    (0..4)
        .find_map(|_| start().ok())
        .unwrap_or_else(|| start().unwrap_or_else(|log| panic!("the server did not start:\n{log}")))
}

/// Polls until `done`, and panics after a minute.
pub(crate) fn wait_for(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A running server, which is killed on drop, and if the test's process dies.
pub(crate) struct Process(Child);

impl Process {
    /// The command for one of the [`programs`]. Add arguments and variables, and [`start`](Self::start) it.
    pub(crate) fn command(program: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", WATCH, "sh"]).arg(programs().join(program));
        command.stdin(Stdio::piped()).process_group(0);
        command
    }

    /// Runs `command` with its output in `log`, until it is `ready`. If it exits, the error is its log.
    pub(crate) fn start(
        command: &mut Command,
        log: &Path,
        mut ready: impl FnMut() -> bool,
    ) -> Result<Self, String> {
        let output = File::create(log).unwrap();
        let mut child = command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
        let mut exited = false;
        wait_for("the server to start", || {
            exited = child.try_wait().unwrap().is_some();
            exited || ready()
        });
        let process = Self(child);
        if exited { Err(fs::read_to_string(log).unwrap()) } else { Ok(process) }
    }

    /// Sends a signal to the server alone.
    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
