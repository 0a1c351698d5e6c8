//! A test that runs itself again, to be a client in a process of its own.

use std::{
    env,
    io::{self, Read},
    path::PathBuf,
    process::Command,
    thread,
};

use kvrack::Wait;

use crate::rig::{CHUNK, Process, Rig, get, prompt, put};

const SOCKET: &str = "KVRACK_TEST_PUPPET_SOCKET";

/// The server's socket, if this process is the puppet.
pub(crate) fn socket() -> Option<PathBuf> {
    env::var_os(SOCKET).map(PathBuf::from)
}

/// The running test again. The path needs no right to the folders that the program lies in.
pub(crate) fn command(rig: &Rig) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env(SOCKET, rig.socket()).current_dir("/");
    command
}

/// Returns once the puppet has come to [`stay`].
pub(crate) fn start(rig: &Rig) -> Process {
    Process::start(&mut command(rig), "staying")
}

/// Holds on to everything until this process is killed.
pub(crate) fn stay() {
    println!("staying");
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

/// Stores a chunk, and stays with a lease on it, a grant to read it, and a slot that is half full.
pub(crate) async fn hold(socket: PathBuf) {
    let (client, chain) = (kvrack::connect(socket).await.unwrap(), prompt("held", 1));
    assert_eq!((put(&client, &chain, CHUNK).await, get(&client, &chain).await), (1, 1));
    let lease = client.lookup(&chain).await;
    let _chunk = lease.load(0..1).next().await.unwrap();
    let mut store = client.store(&prompt("half", 1), 0..1, CHUNK, Wait::ForRoom).unwrap();
    let mut slot = store.next().await.unwrap();
    slot.buffer.bytes_mut().unwrap()[..CHUNK / 2].fill(1);
    stay();
}

/// Whether this process is the one to do the test's work, which it then has all to itself.
pub(crate) fn is_alone() -> bool {
    if socket().is_none() {
        let output = command(&Rig::new()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
    }
    socket().is_some()
}
