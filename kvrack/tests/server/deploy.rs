//! The files of `examples/deploy` agree with the command. No service manager or container runs.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    process::Stdio,
    time::Duration,
};

use kvrack::TierState;

use crate::rig::{Process, Rig};

const CONFIG: &str = include_str!("../../../examples/deploy/kvrack.yaml");
const UNIT: &str = include_str!("../../../examples/deploy/kvrack.service");
const DOCKERFILE: &str = include_str!("../../../examples/deploy/Dockerfile");

/// The same text for a small server in the rig's folder, on a free port of loopback.
fn localize(text: &str) -> String {
    let group = format!("socket_group: {}", rustix::process::getegid().as_raw());
    let changes = [
        ("/usr/local/bin/", ""),
        ("/etc/kvrack/", ""),
        ("/run/kvrack/kvrack.sock", "run/kv.sock"),
        ("/var/", "var/"),
        ("socket_group: kvrack", &group),
        ("0.0.0.0", "127.0.0.1"),
        (":9470", ":0"),
        ("GiB", "MiB"),
    ];
    changes.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
}

fn rig() -> Rig {
    let rig = Rig::new();
    fs::write(rig.path("kvrack.yaml"), localize(CONFIG)).unwrap();
    rig
}

#[test]
fn the_units_command_says_when_it_is_ready_and_stops_cleanly() {
    let rig = rig();
    let setting = |key| localize(UNIT.lines().find_map(|line| line.strip_prefix(key)).unwrap());
    let line = format!("env {} {}", setting("Environment="), setting("ExecStart="));
    let path = rig.path("notify").display().to_string();
    for (name, address) in [
        (path.clone(), SocketAddr::from_pathname(&path)),
        (format!("@{path}"), SocketAddr::from_abstract_name(&path)),
    ] {
        let systemd = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        systemd.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut command = rig.command(&line);
        command.env("NOTIFY_SOCKET", name).stdout(Stdio::null()).stderr(Stdio::null());
        let (server, mut message) = (Process(command.spawn().unwrap()), [0; 64]);
        let len = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..len], b"READY=1");
        rig.run("kvrack status --config kvrack.yaml", 0);
        assert!(server.terminate().success());
    }
}

#[tokio::test]
async fn with_the_images_variables_it_answers_probes() {
    let rig = rig();
    let variables: Vec<_> = DOCKERFILE
        .split_whitespace()
        .filter(|it| it.starts_with("KVRACK_"))
        .map(localize)
        .collect();
    let mut command = rig.command(&format!("env {} kvrack serve", variables.join(" ")));
    let _server = Process::start(command.stderr(Stdio::null()), "ready");
    let report =
        rig.until(|it| it.status.tiers.iter().all(|it| it.state == TierState::Ready)).await;

    let address = report.server.http.unwrap();
    for path in ["/healthz", "/readyz"] {
        let mut answer = String::new();
        let mut stream = TcpStream::connect(address).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n")
            .unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{path}: {answer}");
    }
}
