//! A take-over's listeners, its start by the server itself, and a kill at each of its steps.

use std::{
    fs,
    io::{IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::{SocketAddr, TcpStream},
    os::{
        fd::AsFd,
        unix::net::{UnixDatagram, UnixListener, UnixStream},
    },
    process::Stdio,
};

use rustix::{
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
    process::{Pid, Signal, kill_process},
};
use serde_json::{Value, json};

use crate::{
    reloading::{TAKE_OVER, chunks, disk, ram},
    rig::{CHUNK, Process, Rig, eventually, get, prompt, put},
};

/// The last message of each turn, from the new process's order to its word that it serves.
const STEPS: [&str; 7] =
    ["take_over", "offer", "prepared", "released", "opened", "paused", "serving"];

/// Stands between the two processes, and passes on only the turns that it is told to.
struct Relay {
    /// To the new process, and to the old one.
    ends: [UnixStream; 2],
    new: Process,
}

impl Relay {
    fn start(rig: &Rig) -> Self {
        let (socket, aside) = (rig.socket(), rig.path("run/aside"));
        fs::rename(&socket, &aside).unwrap();
        let listener = UnixListener::bind(&socket).unwrap();
        let new = rig.command(TAKE_OVER).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let (new, (to_new, _)) = (Process(new.unwrap()), listener.accept().unwrap());
        fs::rename(&aside, &socket).unwrap();
        Self { ends: [to_new, UnixStream::connect(socket).unwrap()], new }
    }

    fn pass(&self, turn: usize) {
        let (from, to) = (&self.ends[turn % 2], &self.ends[1 - turn % 2]);
        let mut text = String::new();
        while !text.contains(&format!("{{\"{}\":", STEPS[turn])) {
            let mut spaces = [[MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]; 2];
            let ([incoming, outgoing], mut bytes) = (&mut spaces, vec![0; 1 << 16]);
            let mut control = RecvAncillaryBuffer::new(incoming);
            let into = &mut [IoSliceMut::new(&mut bytes)];
            let len = recvmsg(from, into, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
            assert!(len > 0, "it has hung up in turn {turn}: {text}");
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            let (file, mut control) =
                (file.as_ref().map(AsFd::as_fd), SendAncillaryBuffer::new(outgoing));
            if file.is_some() {
                control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
            }
            sendmsg(to, &[IoSlice::new(&bytes[..len])], &mut control, SendFlags::NOSIGNAL).unwrap();
            text += &String::from_utf8_lossy(&bytes[..len]);
        }
    }
}

fn with_disk() -> Rig {
    Rig::with(json!({"tiers": [ram("8MiB"), disk("a")]}))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_old_server_goes_on_with_its_clients_wherever_the_new_one_is_killed() {
    let (rig, chain) = (with_disk(), prompt("m", 4));
    let (old, client) = (rig.serve(), rig.connect().await);
    put(&client, &chain, CHUNK).await;
    let lease = client.lookup(&chain).await;
    for turns in 0..STEPS.len() {
        let Relay { ends, new } = {
            let relay = Relay::start(&rig);
            (0..turns).for_each(|turn| relay.pass(turn));
            relay
        };
        drop((new, ends));
        assert!(lease.load(3..4).next().await.is_some(), "after {turns} turns");
        put(&client, &prompt(&turns.to_string(), 1), CHUNK).await;
        let is_back = async || client.flush().await.ok().and(Some(chunks(&rig).await));
        assert_eq!(eventually(is_back).await, [5 + turns as u64; 2], "after {turns} turns");
    }
    assert_eq!(get(&client, &chain).await, 4);
    assert!(old.terminate().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_starts_with_the_disk_wherever_the_old_one_is_killed() {
    let (rig, chain) = (with_disk(), prompt("m", 4));
    let (mut old, client) = (rig.serve(), rig.connect().await);
    put(&client, &chain, CHUNK).await;
    client.flush().await.unwrap();
    for turns in 0..=STEPS.len() {
        let relay = Relay::start(&rig);
        (0..turns).for_each(|turn| relay.pass(turn));
        let Relay { ends, new } = relay;
        drop((old, ends));
        rig.until(|it| it.server.pid == new.0.id()).await;
        assert_eq!(chunks(&rig).await[1], 4, "after {turns} turns");
        eventually(async || (get(&client, &chain).await == 4).then_some(())).await;
        old = new;
    }
    drop(old);
    let _fresh = rig.serve();
    assert_eq!(chunks(&rig).await, [0, 4]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_process_that_hangs_in_the_pause_is_given_up_and_never_serves() {
    let (rig, chain) = (Rig::new(), prompt("m", 4));
    let (old, client) = (rig.serve(), rig.connect().await);
    put(&client, &chain, CHUNK).await;
    let relay = Relay::start(&rig);
    (0..5).for_each(|turn| relay.pass(turn));
    relay.new.signal(Signal::STOP);
    relay.pass(5);
    let Relay { ends: [to_new, mut to_old], mut new } = relay;
    // The old server hangs up at its deadline, and the relay does the same.
    to_old.read_to_end(&mut Vec::new()).unwrap();
    drop(to_new);
    new.signal(Signal::CONT);
    assert_eq!(new.0.wait().unwrap().code(), Some(1));
    assert_eq!(get(&client, &chain).await, 4);
    assert_eq!(rig.until(|_| true).await.server.pid, old.0.id());
}

fn http_get(address: SocketAddr, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nhost: {address}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

/// The inodes of the TCP sockets on which a process listens.
fn tcp_listeners(pid: u32) -> Vec<String> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let files: Vec<_> = files.filter_map(|file| fs::read_link(file.path()).ok()).collect();
    let table = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let inodes = rows.filter(|row| row[3] == "0A").map(|row| format!("socket:[{}]", row[9]));
    let mut own: Vec<_> =
        inodes.filter(|it| files.iter().any(|file| file == it.as_str())).collect();
    own.sort();
    own
}

#[tokio::test(flavor = "multi_thread")]
async fn the_listeners_pass_on_and_a_server_that_lingers_lets_go_of_them() {
    let mut tiers = vec![ram("8MiB")];
    if cfg!(feature = "peers") {
        let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let options = json!({"listen": free, "members": [free], "secret_file": "secret"});
        tiers.push(json!({"type": "peers", "options": options}));
    }
    let server = json!({"socket": "run/kv.sock", "http": "127.0.0.1:0"});
    let rig = Rig::with(json!({"tiers": tiers, "server": server}));
    fs::write(rig.path("secret"), "1".repeat(64)).unwrap();
    // With no server to replace, it starts as any other.
    let mut old = rig.start(&format!("{TAKE_OVER} --linger"));
    let (http, before) =
        (rig.until(|_| true).await.server.http.unwrap(), tcp_listeners(old.0.id()));
    assert_eq!(before.len(), tiers.len());
    rig.run("kvrack reload --config kv.yaml", 0);
    let new = rig.start(TAKE_OVER);
    assert_eq!(tcp_listeners(new.0.id()), before);
    eventually(async || tcp_listeners(old.0.id()).is_empty().then_some(())).await;
    chunks(&rig).await;
    assert!(http_get(http, "/readyz").starts_with("HTTP/1.1 200"));
    assert!(old.0.try_wait().unwrap().is_none());
    assert!(old.terminate().success());
    assert_eq!(rig.until(|_| true).await.server.pid, new.0.id());
}

/// Kills a process that is not this one's child.
struct Orphan(Pid);

impl Drop for Orphan {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_runs_the_command_again_and_tells_systemd_of_the_new_process() {
    const UPGRADE: &str = "kvrack reload --upgrade --json --socket run/kv.sock";
    let (rig, chain) = (with_disk(), prompt("m", 4));
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    let mut command = rig.command("kvrack serve --config kv.yaml");
    let mut old = Process::start(command.env("NOTIFY_SOCKET", rig.path("notify")), "ready");
    let client = rig.connect().await;
    put(&client, &chain, CHUNK).await;
    let config = fs::read(rig.path("kv.yaml")).unwrap();
    fs::write(rig.path("kv.yaml"), "tiers: 1").unwrap();
    assert!(rig.run(UPGRADE, 2).contains("the new process has not started: kv.yaml: tiers"));

    fs::write(rig.path("kv.yaml"), config).unwrap();
    let pid = serde_json::from_str::<Value>(&rig.run(UPGRADE, 0)).unwrap()["pid"].as_i64().unwrap();
    let _new = Orphan(Pid::from_raw(pid as i32).unwrap());
    assert!(old.0.wait().unwrap().success());
    let mut told = [(); 3].map(|()| {
        let mut bytes = [0; 64];
        let len = systemd.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..len]).into_owned()
    });
    told.sort();
    assert_eq!(told, [&*format!("MAINPID={pid}"), "READY=1", "READY=1"]);
    client.flush().await.unwrap();
    assert_eq!((chunks(&rig).await, get(&client, &chain).await), (vec![4, 4], 4));
}
