//! Accepts clients, and pauses and resumes all their sessions together.

use std::{collections::VecDeque, pin::pin, sync::Arc};

use kvrack_backend::{Error, ErrorKind};
use tokio::{net::UnixListener, sync::watch, task::JoinSet, time::sleep};

use super::{
    host::Host,
    session::{Ordered, Outcome, Paused, Session},
};
use crate::http::ACCEPT_PAUSE;

/// How many orders may wait for the one that is being carried out.
const MAX_ORDERS: usize = 16;

pub(super) struct Sessions {
    pub(super) listener: UnixListener,
    /// The number of the latest client.
    pub(super) accepted: u64,
    tasks: JoinSet<Option<Outcome>>,
    pausing: watch::Sender<bool>,
    orders: VecDeque<Ordered>,
}

impl Sessions {
    pub(super) fn new(listener: UnixListener, accepted: u64) -> Self {
        let (tasks, pausing, orders) = Default::default();
        Self { listener, accepted, tasks, pausing, orders }
    }

    /// Accepts clients until an order comes.
    pub(super) async fn next_order(&mut self, host: &Arc<Host>) -> Ordered {
        loop {
            match self.orders.pop_front() {
                Some(order) => return order,
                None => self.step(host).await,
            }
        }
    }

    /// Accepts clients until `work` is done.
    pub(super) async fn during<T>(&mut self, host: &Arc<Host>, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return done,
                () = self.step(host) => {}
            }
        }
    }

    /// Stops every session. New clients wait in the kernel's queue.
    pub(super) async fn pause(&mut self) -> Vec<Paused> {
        self.pausing.send_replace(true);
        let mut paused = Vec::new();
        while let Some(outcome) = self.tasks.join_next().await {
            paused.extend(outcome.ok().flatten().and_then(|it| self.set_order_aside(it)));
        }
        self.pausing.send_replace(false);
        paused
    }

    /// All get their leases back before any is served, and so can make the cache evict.
    pub(super) fn resume(&mut self, host: &Arc<Host>, paused: Vec<Paused>) {
        let resume = |paused| {
            let session = Session::resume(host.clone(), paused);
            session.inspect_err(|error| tracing::warn!("a client has been dropped: {error}")).ok()
        };
        for session in paused.into_iter().filter_map(resume).collect::<Vec<_>>() {
            self.tasks.spawn(session.run(self.pausing.subscribe()));
        }
    }

    pub(super) async fn shutdown(self) {
        let Self { listener, mut tasks, .. } = self;
        drop(listener);
        tasks.shutdown().await;
    }

    async fn step(&mut self, host: &Arc<Host>) {
        tokio::select! {
            Some(outcome) = self.tasks.join_next() => {
                outcome.ok().flatten().and_then(|it| self.set_order_aside(it));
            }
            connection = self.listener.accept() => match connection {
                Ok((stream, _)) => {
                    self.accepted += 1;
                    let (host, number, unread) = (host.clone(), self.accepted, Vec::new());
                    let session = Session::New { host, number, stream, unread };
                    self.tasks.spawn(session.run(self.pausing.subscribe()));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a client: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }

    fn set_order_aside(&mut self, outcome: Outcome) -> Option<Paused> {
        match outcome {
            Outcome::Paused(paused) => return Some(paused),
            Outcome::Ordered(order) if self.orders.len() < MAX_ORDERS => {
                self.orders.push_back(order)
            }
            Outcome::Ordered(order) => {
                let message = format!("{MAX_ORDERS} reloads or take-overs are waiting already");
                order.channel.fail(&Error::new(ErrorKind::Full, message));
            }
        }
        None
    }
}
