//! One connection: the task that reads it, and what must go when it ends.

use std::{
    collections::{HashMap, VecDeque},
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

use kvrack_backend::{Error, ErrorKind, Result, Segment};
use kvrack_lock::Mutex;
use kvrack_manager::{
    Namespace,
    service::{MAX_FIELDS_BYTES, fields_bytes},
};
use kvrack_memory::View;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::grant::{Granted, Holder};
use crate::{
    protocol::{Inbox, NO_EXCHANGE, Outbox, Reply, Request, Welcome},
    report::{Fields, MAX_NAMESPACES},
};

pub(super) enum Answer {
    Reply(Reply),
    Granted { grants: Vec<Granted>, last: bool },
}

pub(super) type Answers = UnboundedReceiver<Result<Answer>>;

pub(super) struct Connection {
    pub(super) outbox: Arc<Outbox>,
    pub(super) welcome: Welcome,
    open: Mutex<Option<Open>>,
}

struct Open {
    holder: Arc<Holder>,
    exchanges: HashMap<u64, UnboundedSender<Result<Answer>>>,
    opened: u64,
    segments: HashMap<u64, View>,
    pool_bytes: u64,
    described: VecDeque<Fields>,
    /// The server has missed a deadline, and nothing has come from it since.
    is_stalled: bool,
}

impl Connection {
    pub(super) fn start(
        outbox: Arc<Outbox>,
        inbox: Inbox,
        welcome: Welcome,
        lifeline: Option<OwnedFd>,
    ) -> Arc<Self> {
        let open = Open {
            holder: Holder::new(outbox.clone(), welcome.epoch, lifeline),
            exchanges: HashMap::new(),
            opened: NO_EXCHANGE,
            segments: HashMap::new(),
            pool_bytes: welcome.pool_bytes,
            described: VecDeque::new(),
            is_stalled: false,
        };
        let connection = Arc::new(Self { outbox, welcome, open: Mutex::new(Some(open)) });
        tokio::spawn(Reader(connection.clone()).run(inbox));
        connection
    }

    pub(super) fn is_open(&self) -> bool {
        !self.outbox.is_inherited() && self.open.lock().is_some()
    }

    pub(super) fn pool_bytes(&self) -> Option<u64> {
        self.with(|open| open.pool_bytes)
    }

    /// Those that are mapped, oldest first.
    pub(super) fn segments(&self) -> Vec<Segment> {
        let handles = |open: &mut Open| {
            open.segments.iter().map(|(id, view)| view.segment(*id)).collect::<Vec<_>>()
        };
        let mut segments = self.with(handles).unwrap_or_default();
        segments.sort_unstable_by_key(Segment::id);
        segments
    }

    /// Fails every exchange. A segment stays mapped only for the buffers that are still in use.
    pub(super) fn end(&self) {
        let open = (!self.outbox.is_inherited()).then(|| self.open.lock().take()).flatten();
        for id in open.iter().flat_map(|open| open.exchanges.keys()) {
            self.outbox.send(*id, &Request::End {});
        }
    }

    /// A number for a new exchange, and where its answers arrive.
    pub(super) fn register(&self) -> Result<(u64, Answers)> {
        let register = |open: &mut Open| {
            if open.is_stalled {
                return Err(silent());
            }
            let (sender, answers) = unbounded_channel();
            open.opened += 1;
            open.exchanges.insert(open.opened, sender);
            Ok((open.opened, answers))
        };
        self.with(register).ok_or_else(gone)?
    }

    pub(super) fn unregister(&self, id: u64) {
        if self.with(|open| open.exchanges.remove(&id)).is_some() {
            self.outbox.send(id, &Request::End {});
        }
    }

    /// Fails new exchanges at once, until the server speaks again, which the ping sees to.
    ///
    /// Hanging up instead would leave the server with grants that no one can release.
    pub(super) fn stall(&self) {
        if self.with(|open| std::mem::replace(&mut open.is_stalled, true)) == Some(false) {
            tracing::warn!("{}; lookups miss until it does", silent());
            self.outbox.send(NO_EXCHANGE, &Request::Ping {});
        }
    }

    /// Tells the server of a namespace that it has not heard of lately.
    pub(super) fn describe(&self, namespace: &Namespace) {
        let fields = namespace.fields();
        self.with(|open| {
            // A chain that has come from another process has no fields.
            if !fields.is_empty() && !open.described.contains(fields) {
                open.described.truncate(MAX_NAMESPACES - 1);
                open.described.push_front(fields.clone());
                if fields_bytes(fields) <= MAX_FIELDS_BYTES {
                    let fields = fields.clone();
                    self.outbox.send_soon(NO_EXCHANGE, &Request::Describe { fields });
                }
            }
        });
    }

    /// In a forked child, the lock may belong to a thread that is not there.
    fn with<T>(&self, work: impl FnOnce(&mut Open) -> T) -> Option<T> {
        (!self.outbox.is_inherited()).then(|| self.open.lock().as_mut().map(work))?
    }
}

/// The connection's task. The connection ends with it, also if its runtime shuts down.
struct Reader(Arc<Connection>);

impl Reader {
    async fn run(self, mut inbox: Inbox) {
        let Self(connection) = &self;
        let read = async {
            while let Some(message) = inbox.next().await? {
                let has_file = matches!(message.body, Ok(Reply::Segment { .. }));
                let file = has_file.then(|| inbox.take_file()).flatten();
                connection.with(|open| open.receive(message.id, message.body, file));
            }
            Err::<(), _>(gone())
        };
        tokio::select! {
            Err(why) = read => if connection.is_open() {
                tracing::warn!("{why}; lookups miss and stores are dropped until it is back");
            },
            () = connection.outbox.write_behind() => {}
        }
        connection.outbox.hang_up();
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl Open {
    /// An answer that no one waits for any more drops here, which releases its grants.
    fn receive(&mut self, id: u64, reply: Result<Reply>, file: Option<OwnedFd>) {
        self.is_stalled = false;
        let answer = match reply {
            Ok(Reply::Segment { segment }) => return self.map(segment, file),
            Ok(Reply::Retired { segment }) => return unmap(self.segments.remove(&segment)),
            Ok(Reply::Pool { bytes }) => {
                self.pool_bytes = bytes;
                return;
            }
            Ok(Reply::Granted { grants, last }) => {
                let accept = |grant| Granted::new(&self.holder, &self.segments, &grant);
                let all: Vec<_> = grants.into_iter().map(accept).collect();
                let last = last || all.iter().any(Option::is_none);
                Ok(Answer::Granted { grants: all.into_iter().map_while(|it| it).collect(), last })
            }
            Ok(Reply::Error(failure)) => Err(failure.into()),
            other => other.map(Answer::Reply),
        };
        if let Some(exchange) = self.exchanges.get(&id) {
            let _ = exchange.send(answer);
        }
    }

    fn map(&mut self, segment: u64, file: Option<OwnedFd>) {
        let lost = || std::io::Error::other("there is no descriptor for it; raise ulimit -n");
        let mapped = Mapped { outbox: Arc::downgrade(&self.holder.outbox), segment };
        match file.ok_or_else(lost).and_then(|file| View::new(file, mapped)) {
            Ok(view) => {
                self.segments.insert(segment, view.clone());
                tokio::task::spawn_blocking(move || view.warm());
            }
            Err(error) => tracing::warn!("cannot map a segment of the server's pool: {error}"),
        }
    }
}

/// Tells the server when nothing here maps or pins a segment any more.
struct Mapped {
    outbox: Weak<Outbox>,
    segment: u64,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if let Some(outbox) = self.outbox.upgrade() {
            outbox.send(NO_EXCHANGE, &Request::Unmapped { segment: self.segment });
        }
    }
}

/// Tearing down a segment's page tables takes milliseconds, which no reply should wait for.
fn unmap(view: Option<View>) {
    tokio::task::spawn_blocking(move || drop(view));
}

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::Io, "the connection to the server has ended")
}

pub(super) fn silent() -> Error {
    Error::new(ErrorKind::Timeout, "the server does not answer; it may be stopped or overloaded")
}

pub(super) fn unexpected() -> Error {
    Error::new(ErrorKind::Incompatible, "the server's answer does not fit the request")
}
