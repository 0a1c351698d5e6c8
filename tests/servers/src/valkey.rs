//! A real Valkey, alone or as a cluster, and a way to change its keys from outside.

use std::{fs, path::PathBuf};

use redis::{Cmd, Connection, FromRedisValue, cmd};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Certificates, free_port,
    process::{Process, retry, wait_for},
};

const SLOTS: usize = 16384;

/// Servers that end on drop. Every method blocks, and panics if it fails.
pub struct Valkey {
    nodes: Vec<Node>,
    certificates: Option<Certificates>,
    _folder: TempDir,
}

impl Valkey {
    /// One server.
    pub fn start() -> Self {
        Self::launch(1, 1, None)
    }

    /// One server that speaks only TLS, with a private authority.
    pub fn with_tls() -> Self {
        Self::launch(1, 1, Some("127.0.0.1"))
    }

    /// A cluster of three primaries.
    pub fn cluster() -> Self {
        Self::launch(3, 3, None)
    }

    /// A cluster of three primaries that speak only TLS.
    pub fn cluster_with_tls() -> Self {
        Self::launch(3, 3, Some("127.0.0.1"))
    }

    /// The same, with a certificate that names only `localhost`.
    pub fn cluster_with_named_tls() -> Self {
        Self::launch(3, 3, Some("localhost"))
    }

    /// A cluster of one primary, the first node, and its replica.
    pub fn shard() -> Self {
        let valkey = Self::launch(2, 1, None);
        let ids = valkey.on_each::<String>("CLUSTER MYID");
        // A replica is listed only once something has reached it.
        valkey.on_each::<()>("CONFIG SET repl-diskless-sync-delay 0 repl-ping-replica-period 1");
        valkey.on_node::<()>(1, &format!("CLUSTER REPLICATE {}", ids[0]));
        wait_for("the replica to be listed", || {
            let views = valkey.on_each::<redis::Value>("CLUSTER SLOTS");
            views.iter().all(|view| format!("{view:?}").contains(&ids[1]))
        });
        valkey
    }

    /// A Sentinel that watches no server.
    pub fn sentinel() -> Self {
        let folder = TempDir::new().unwrap();
        let start = || {
            let (port, path) = (free_port(), |name| folder.path().join(name));
            fs::write(path("sentinel.conf"), format!("bind 127.0.0.1\nport {port}\n")).unwrap();
            let mut command = Process::command("valkey-server");
            command.arg(path("sentinel.conf")).arg("--sentinel").arg("--dir").arg(folder.path());
            let ready = || fs::read_to_string(path("log")).unwrap().contains("Sentinel ID is");
            let process = Some(Process::start(&mut command, &path("log"), ready)?);
            Ok(Node { folder: folder.path().into(), port, bus: None, process })
        };
        Self { nodes: vec![retry(start)], certificates: None, _folder: folder }
    }

    /// The files of a server that speaks TLS.
    pub fn certificates(&self) -> &Certificates {
        self.certificates.as_ref().unwrap()
    }

    /// The `options` of a tier that uses it.
    pub fn options(&self) -> Value {
        let port = self.port();
        match &self.certificates {
            Some(files) => {
                json!({"url": format!("rediss://127.0.0.1:{port}"), "ca_file": files.ca})
            }
            None => json!({"url": format!("redis://127.0.0.1:{port}")}),
        }
    }

    /// The first node's port.
    pub fn port(&self) -> u16 {
        self.nodes[0].port
    }

    /// The first node's Unix socket.
    pub fn socket(&self) -> PathBuf {
        self.nodes[0].socket()
    }

    /// Kills every node, and so loses every key.
    pub fn stop(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.process = None);
    }

    /// Gives every node of a cluster this host name, and waits until all know.
    pub fn announce(&self, hostname: &str) {
        self.on_each::<()>(&format!("CONFIG SET cluster-announce-hostname {hostname}"));
        wait_for("the names to spread", || {
            let views = self.on_each::<String>("CLUSTER NODES");
            views.iter().flat_map(|view| view.lines()).all(|node| node.contains(hostname))
        });
    }

    /// Kills one node.
    pub fn stop_node(&mut self, node: usize) {
        self.nodes[node].process = None;
    }

    /// Starts every node anew on its ports.
    pub fn restart(&mut self) {
        self.stop();
        for node in &mut self.nodes {
            retry(|| node.start(self.certificates.as_ref()));
        }
        self.wait_for_cluster();
    }

    /// Freezes every node, so that it takes connections and answers nothing.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    /// Ends a [`pause`](Self::pause).
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// The name of every key, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.on_each::<Vec<String>>("KEYS *").concat();
        names.sort();
        names
    }

    /// Deletes a key, which must be there.
    pub fn delete(&self, name: &str) {
        assert_eq!(self.on_owner::<u32>(cmd("DEL").arg(name)), 1, "no key {name}");
    }

    /// The value of a key, which must be there.
    pub fn read(&self, name: &str) -> Vec<u8> {
        self.on_owner(cmd("GET").arg(name))
    }

    /// Flips a bit of a value's last byte, which is payload in every value of kvrack's.
    pub fn damage(&self, name: &str) {
        let value = self.read(name);
        let last = value.len() - 1;
        self.on_owner(cmd("SETRANGE").arg(name).arg(last).arg(&[value[last] ^ 1]))
    }

    /// Sets a key.
    pub fn write(&self, name: &str, bytes: &[u8]) {
        self.on_owner(cmd("SET").arg(name).arg(bytes))
    }

    /// Runs a command, given as words with spaces between them, on every node.
    pub fn on_each<T: FromRedisValue>(&self, words: &str) -> Vec<T> {
        (0..self.nodes.len()).map(|node| self.on_node(node, words)).collect()
    }

    /// Runs a command, given as words with spaces between them, on one node.
    pub fn on_node<T: FromRedisValue>(&self, node: usize, words: &str) -> T {
        let mut command = Cmd::new();
        command.arg(words.split(' ').collect::<Vec<_>>());
        command.query(&mut self.nodes[node].connect()).unwrap()
    }

    /// Runs a command on the node that serves its key.
    pub fn on_owner<T: FromRedisValue>(&self, command: &Cmd) -> T {
        let mut replies = self.nodes.iter().map(|node| command.query(&mut node.connect()));
        let moved = |error: &redis::RedisError| error.code() == Some("MOVED");
        replies.find(|reply| !reply.as_ref().is_err_and(moved)).unwrap().unwrap()
    }

    fn launch(count: usize, primaries: usize, tls_host: Option<&str>) -> Self {
        let folder = TempDir::new().unwrap();
        let certificates = tls_host.map(|host| Certificates::for_host(folder.path(), host));
        let start = |index: usize| {
            let (folder, bus) =
                (folder.path().join(index.to_string()), (count > 1).then(free_port));
            let mut node = Node { folder, port: free_port(), bus, process: None };
            node.start(certificates.as_ref()).map(|()| node)
        };
        let nodes = (0..count).map(|index| retry(|| start(index))).collect();
        let valkey = Self { nodes, certificates, _folder: folder };
        for (index, node) in valkey.nodes.iter().enumerate() {
            let Some(bus) = node.bus else { continue };
            let (first, last) = (SLOTS * index / primaries, SLOTS * (index + 1) / primaries - 1);
            valkey.on_node::<()>(index, &format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            if index < primaries {
                valkey.on_node::<()>(index, &format!("CLUSTER ADDSLOTSRANGE {first} {last}"));
            }
            for earlier in 0..index {
                valkey
                    .on_node::<()>(earlier, &format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port));
            }
        }
        valkey.wait_for_cluster();
        valkey
    }

    fn wait_for_cluster(&self) {
        let is_up = |info: &String| info.contains("cluster_state:ok");
        wait_for("the cluster to form", || {
            self.nodes.len() == 1 || self.on_each("CLUSTER INFO").iter().all(is_up)
        });
    }

    fn signal(&self, signal: Signal) {
        self.nodes.iter().flat_map(|node| &node.process).for_each(|process| process.signal(signal));
    }
}

struct Node {
    folder: PathBuf,
    port: u16,
    /// The port on which a cluster's nodes talk to each other.
    bus: Option<u16>,
    process: Option<Process>,
}

impl Node {
    fn start(&mut self, certificates: Option<&Certificates>) -> Result<(), String> {
        fs::create_dir_all(&self.folder).unwrap();
        let (port, log) = (self.port.to_string(), self.folder.join("log"));
        let mut command = Process::command("valkey-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--appendonly", "no"]);
        command.arg("--dir").arg(&self.folder).arg("--unixsocket").arg(self.socket());
        // A user and a socket of its own let the rig in, whatever a test does to the others.
        command.args("--user rig on nopass ~* +@all".split(' '));
        if let Some(files) = certificates {
            command.args(["--port", "0", "--tls-port", &port, "--tls-auth-clients", "no"]);
            command.arg("--tls-cert-file").arg(&files.certificate);
            command.arg("--tls-key-file").arg(&files.key).arg("--tls-ca-cert-file").arg(&files.ca);
        } else {
            command.args(["--port", &port]);
        }
        if let Some(bus) = self.bus {
            command.args(["--cluster-enabled", "yes", "--cluster-port", &bus.to_string()]);
            command.args(["--cluster-announce-ip", "127.0.0.1"]);
            command.args(["--tls-cluster", if certificates.is_some() { "yes" } else { "no" }]);
        }
        let ready = || fs::read_to_string(&log).unwrap().contains("Ready to accept connections");
        self.process = Some(Process::start(&mut command, &log, ready)?);
        Ok(())
    }

    fn socket(&self) -> PathBuf {
        self.folder.join("socket")
    }

    fn connect(&self) -> Connection {
        let url = format!("unix://{}?user=rig&pass=any", self.socket().display());
        redis::Client::open(url).unwrap().get_connection().unwrap()
    }
}
