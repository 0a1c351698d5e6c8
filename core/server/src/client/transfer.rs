//! Leases, loads and stores. Each asks for its next batch while the caller copies this one.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

use kvrack_backend::{Buffer, BufferMut, Error, ErrorKind, Placement, Result, async_trait};
use kvrack_manager::{
    Chain, Slot,
    service::{self, Leased, Loading, Source, Storing},
};

use super::{
    connection::Answer,
    exchange::{Exchange, PROMPT},
    grant::{Granted, Ticket},
    link::Link,
};
use crate::protocol::{Reply, Request};

/// The grants of one load or store, in order.
struct Batches {
    exchange: Exchange,
    ready: VecDeque<Granted>,
    is_asking: bool,
    is_over: bool,
}

impl Batches {
    fn new(exchange: Exchange) -> Self {
        Self { exchange, ready: VecDeque::new(), is_asking: false, is_over: false }
    }

    async fn next(&mut self) -> Option<Granted> {
        while self.ready.is_empty() && !self.is_over {
            self.fetch(Request::Next { ahead: false, in_flight: 0 }).await;
        }
        self.pop()
    }

    /// The next grant, if the server has memory for it now.
    async fn next_ahead(&mut self, in_flight: usize) -> Option<Granted> {
        // A request that is out already may have come too early, so an empty answer to it is not final.
        for _ in 0..1 + usize::from(self.is_asking) {
            if self.ready.is_empty() && !self.is_over {
                self.fetch(Request::Next { ahead: true, in_flight }).await;
            }
        }
        self.pop()
    }

    async fn fetch(&mut self, next: Request) {
        self.ask(next);
        let answer = self.exchange.answer(self.max_wait()).await;
        self.is_asking = false;
        match answer {
            Ok(Answer::Granted { grants, last }) => {
                (self.ready, self.is_over) = (grants.into(), last)
            }
            _ => self.is_over = true,
        }
        if !self.ready.is_empty() {
            self.ask(Request::Next { ahead: true, in_flight: 0 });
        }
    }

    fn pop(&mut self) -> Option<Granted> {
        // A forked child has none of the mappings.
        self.ready.pop_front().filter(|_| self.exchange.connection.is_open())
    }

    fn ask(&mut self, next: Request) {
        if !self.is_asking && !self.is_over {
            self.is_asking = true;
            self.exchange.send(&next);
        }
    }

    fn max_wait(&self) -> Duration {
        Duration::from_millis(self.exchange.connection.welcome.patience_ms) + PROMPT
    }

    async fn finish(mut self) -> Result<usize> {
        self.ready.clear();
        self.exchange.send(&Request::Finish {});
        loop {
            if let Answer::Reply(Reply::Accepted { chunks }) =
                self.exchange.answer(self.max_wait()).await?
            {
                return Ok(chunks);
            }
        }
    }
}

/// The default is a miss.
#[derive(Default)]
pub(super) struct Lease {
    pub(super) exchange: Option<Exchange>,
    pub(super) chunks: usize,
    pub(super) sources: Vec<Source>,
}

impl Leased for Lease {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn sources(&self) -> Vec<Source> {
        self.sources.clone()
    }

    fn load(&self, chunks: Range<usize>) -> Box<dyn Loading> {
        let exchange = self.exchange.as_ref().filter(|_| !chunks.is_empty()).and_then(|lease| {
            let request = Request::Load { lease: lease.id, chunks };
            Exchange::open(lease.connection.clone(), &request, None).ok()
        });
        Box::new(Load(exchange.map(Batches::new)))
    }
}

struct Load(Option<Batches>);

#[async_trait]
impl Loading for Load {
    async fn next(&mut self) -> Option<Buffer> {
        let granted = self.0.as_mut()?.next().await;
        if granted.is_none() {
            self.0 = None;
        }
        Some(Buffer::new(granted?.memory))
    }

    async fn next_ahead(&mut self, in_flight: usize) -> Option<Buffer> {
        Some(Buffer::new(self.0.as_mut()?.next_ahead(in_flight).await?.memory))
    }
}

pub(super) struct ClientPut {
    link: Arc<Link>,
    /// What opens the store. That may have to reconnect, so it is left to the first wait.
    opening: Option<(Request, Chain)>,
    batches: Option<Batches>,
    /// Why it cannot be sent to any server.
    refusal: Option<Error>,
    /// The slots that the caller has.
    lent: Vec<(usize, Option<Placement>, Weak<Ticket>)>,
}

impl ClientPut {
    pub(super) fn new(link: Arc<Link>, request: Request, part: Chain) -> Self {
        Self {
            link,
            opening: Some((request, part)),
            batches: None,
            refusal: None,
            lent: Vec::new(),
        }
    }

    async fn open(&mut self) {
        if let Some((request, part)) = &self.opening {
            let connection = self.link.connection().await;
            let exchange = connection.and_then(|it| Exchange::open(it, request, Some(part)));
            self.opening = None;
            match exchange {
                Ok(exchange) => self.batches = Some(Batches::new(exchange)),
                Err(error) if error.kind() == ErrorKind::Input => self.refusal = Some(error),
                Err(_) => {}
            }
        }
    }

    fn lend(&mut self, Granted { index, memory, ticket }: Granted) -> Option<Slot> {
        let buffer = BufferMut::new(memory);
        self.lent.retain(|(_, _, ticket)| ticket.strong_count() > 0);
        self.lent.push((index, buffer.placement(), ticket));
        Some(service::slot(index, buffer, self.batches.as_ref()?.exchange.id))
    }
}

#[async_trait]
impl Storing for ClientPut {
    async fn next(&mut self) -> Option<Slot> {
        self.open().await;
        let granted = self.batches.as_mut()?.next().await?;
        self.lend(granted)
    }

    async fn next_ahead(&mut self, in_flight: usize) -> Option<Slot> {
        let granted = self.batches.as_mut()?.next_ahead(in_flight).await?;
        self.lend(granted)
    }

    /// The commit is sent as the slot drops. One of another store, or that was altered, is released.
    fn commit(&mut self, slot: Slot) {
        let given = (slot.index, slot.buffer.placement());
        let mut same = self.lent.iter().filter(|(index, at, _)| (*index, *at) == given);
        if let Some(ticket) = same.find_map(|(_, _, ticket)| ticket.upgrade())
            && let Some(Batches { exchange, .. }) = &self.batches
            && exchange.connection.is_open()
        {
            ticket.commit_to(exchange.id);
            drop((ticket, slot));
            // After the commit, so that no flush can come between the two.
            self.link.unflushed.note(exchange.connection.welcome.epoch);
        }
    }

    async fn finish(&mut self) -> Result<usize> {
        self.open().await;
        let Some(batches) = self.batches.take() else {
            return self.refusal.take().map_or(Ok(0), Err);
        };
        let epoch = batches.exchange.connection.welcome.epoch;
        match batches.finish().await {
            // A chunk that was cached already may not be flushed either.
            Ok(chunks @ 1..) => {
                self.link.unflushed.note(epoch);
                Ok(chunks)
            }
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Timeout) => Ok(0),
            outcome => outcome,
        }
    }
}
