//! An HTTP proxy in front of MinIO, for the faults that MinIO never shows.
//!
//! It also serves as an `HTTP_PROXY` or `HTTPS_PROXY`. Whatever host a request names, it goes to the
//! proxy's one server.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use kvrack_lock::Mutex;

/// What the proxy does to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Answers 503 `SlowDown`.
    SlowDown,
    /// Answers with this status and this error code of S3.
    Refuse(u16, &'static str),
    /// Reads no further than the request's head until [`Proxy::heal`].
    Hold,
    /// Sends half of an answer's body, and no more until [`Proxy::heal`].
    StallBody,
    /// Sends half of an answer's body, and hangs up.
    CutBody,
    /// Refuses every request that carries a checksum, as some compatible stores do.
    RejectChecksums,
    /// Cuts each page of a listing down to this many names, at least one.
    ShortPages(usize),
    /// Replaces the first text with the second in an answer's head.
    Rewrite(&'static str, &'static str),
}

/// Listens on loopback until it is dropped.
pub struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    rules: Vec<Rule>,
    delay: Duration,
    heals: u64,
    counts: HashMap<String, usize>,
    in_flight: usize,
    peak: usize,
    stopped: bool,
}

struct Rule {
    fault: Fault,
    pattern: String,
    left: usize,
}

impl Proxy {
    /// A proxy to the plain HTTP server at this port of 127.0.0.1.
    pub fn to(server: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        // The standard backlog drops some of a wave of new connections, for a second.
        rustix::net::listen(&listener, 1024).expect("a longer backlog");
        let port = listener.local_addr().expect("the proxy's address").port();
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.lock().stopped) {
                let state = shared.clone();
                thread::spawn(move || serve(&state, client, server));
            }
        });
        Self { port, state }
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Does this to every request from now on.
    pub fn fail(&self, fault: Fault) {
        self.fail_some(fault, "", usize::MAX);
    }

    /// Does this to the next `count` requests that have `pattern` in their head, such as `"GET "`.
    pub fn fail_some(&self, fault: Fault, pattern: &str, count: usize) {
        self.state.lock().rules.push(Rule { fault, pattern: pattern.to_owned(), left: count });
    }

    /// Ends every fault, and lets held requests go on.
    pub fn heal(&self) {
        let mut state = self.state.lock();
        state.rules.clear();
        state.heals += 1;
    }

    /// Adds this much time to each request.
    pub fn delay(&self, delay: Duration) {
        self.state.lock().delay = delay;
    }

    /// How many requests have come with this method, such as `"HEAD"`.
    pub fn count(&self, method: &str) -> usize {
        self.state.lock().counts.get(method).copied().unwrap_or(0)
    }

    /// How many requests wait for their answer.
    pub fn in_flight(&self) -> usize {
        self.state.lock().in_flight
    }

    /// The most requests that were in flight at once.
    pub fn peak(&self) -> usize {
        self.state.lock().peak
    }

    /// Starts the counts and the peak again.
    pub fn reset_counts(&self) {
        let mut state = self.state.lock();
        state.counts.clear();
        state.peak = state.in_flight;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().stopped = true;
        self.heal();
        // Wakes the listener.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl State {
    /// Counts a request, and gives the fault that it gets.
    fn admit(&mut self, head: &str) -> Option<Fault> {
        let method = head.split(' ').next().unwrap_or_default();
        *self.counts.entry(method.to_owned()).or_default() += 1;
        self.in_flight += 1;
        self.peak = self.peak.max(self.in_flight);
        let rule = self.rules.iter_mut().find(|it| it.left > 0 && head.contains(&it.pattern))?;
        rule.left -= 1;
        Some(rule.fault)
    }
}

fn serve(state: &Mutex<State>, client: TcpStream, server: u16) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut client = BufReader::new(client);
    loop {
        let head = read_head(&mut client)?;
        let (fault, delay, heals) = {
            let mut state = state.lock();
            (state.admit(&head), state.delay, state.heals)
        };
        if head.starts_with("CONNECT ") {
            state.lock().in_flight -= 1;
            return tunnel(client, server);
        }
        let wait_for_heal = || {
            while state.lock().heals == heals {
                thread::sleep(Duration::from_millis(10));
            }
        };
        thread::sleep(delay);
        if fault == Some(Fault::Hold) {
            wait_for_heal();
        }
        let answer = answer(&head, &mut client, fault, server);
        state.lock().in_flight -= 1;
        let ((head, body), client) = (answer?, client.get_mut());
        let (first, second) = body.split_at(body.len() / 2);
        client.write_all(format!("{head}\r\n").as_bytes())?;
        client.write_all(first)?;
        match fault {
            Some(Fault::StallBody) if !body.is_empty() => wait_for_heal(),
            Some(Fault::CutBody) if !body.is_empty() => return Ok(()),
            _ => {}
        }
        client.write_all(second)?;
    }
}

fn tunnel(mut client: BufReader<TcpStream>, server: u16) -> io::Result<()> {
    let mut to_server = TcpStream::connect((Ipv4Addr::LOCALHOST, server))?;
    let (mut from_server, mut to_client) = (to_server.try_clone()?, client.get_ref().try_clone()?);
    to_client.write_all(b"HTTP/1.1 200 Proxy\r\n\r\n")?;
    thread::spawn(move || io::copy(&mut from_server, &mut to_client));
    let copied = io::copy(&mut client, &mut to_server);
    copied.and(to_server.shutdown(Shutdown::Both))
}

/// The answer's head, without its blank line, and its body.
fn answer(
    head: &str,
    client: &mut impl Read,
    fault: Option<Fault>,
    server: u16,
) -> io::Result<(String, Vec<u8>)> {
    let len = between(head, "content-length: ", "\r\n").and_then(|len| len.parse().ok());
    let mut body = vec![0; len.unwrap_or(0)];
    client.read_exact(&mut body)?;
    let has_checksum = head.contains("\nx-amz-checksum-crc") || head.contains("\nx-amz-trailer");
    let (status, code) = match fault {
        Some(Fault::SlowDown) => (503, "SlowDown"),
        Some(Fault::Refuse(status, code)) => (status, code),
        Some(Fault::RejectChecksums) if has_checksum => (501, "NotImplemented"),
        _ => {
            let (answer, body) = forward(head, &body, server)?;
            return Ok(match fault {
                Some(Fault::ShortPages(names)) if head.contains("list-type=2") => {
                    let page = shorten(&String::from_utf8_lossy(&body), names);
                    (head_of(200, page.len()), page.into())
                }
                Some(Fault::Rewrite(from, to)) => (answer.replace(from, to), body),
                _ => (answer, body),
            });
        }
    };
    let error = format!("<Error><Code>{code}</Code><Message>From the proxy</Message></Error>");
    let error = if head.starts_with("HEAD ") { String::new() } else { error };
    Ok((head_of(status, error.len()), error.into()))
}

fn forward(head: &str, body: &[u8], server: u16) -> io::Result<(String, Vec<u8>)> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server))?;
    server.set_nodelay(true)?;
    server.write_all(format!("{head}connection: close\r\n\r\n").as_bytes())?;
    server.write_all(body)?;
    let (mut server, mut body) = (BufReader::new(server), Vec::new());
    let head = read_head(&mut server)?.replace("Connection: close\r\n", "");
    server.read_to_end(&mut body)?;
    Ok((head, body))
}

/// The request is signed, so it is the answer that changes. MinIO's token is a name in Base64.
fn shorten(page: &str, names: usize) -> String {
    let entries: Vec<_> = page.split("<Contents>").skip(1).collect();
    if entries.len() <= names {
        return page.to_owned();
    }
    let last = between(entries[names - 1], "<Key>", "</Key>").unwrap_or_default();
    format!(
        "<ListBucketResult><IsTruncated>true</IsTruncated>\
         <NextContinuationToken>{}</NextContinuationToken><Contents>{}</ListBucketResult>",
        aws_smithy_types::base64::encode(last),
        entries[..names].join("<Contents>"),
    )
}

fn read_head(from: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if from.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    head.truncate(head.len() - 2);
    Ok(head)
}

fn head_of(status: u16, len: usize) -> String {
    format!("HTTP/1.1 {status} Proxy\r\nContent-Length: {len}\r\n")
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}
