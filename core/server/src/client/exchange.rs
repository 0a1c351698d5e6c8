//! One request and its answers, each awaited under a deadline.

use std::{sync::Arc, time::Duration};

use kvrack_backend::Result;
use kvrack_manager::{Chain, service::encode};
use tokio::time::{sleep, timeout};

use super::connection::{Answer, Answers, Connection, gone, silent};
use crate::protocol::Request;

/// The deadline of what a server answers from memory.
pub(super) const PROMPT: Duration = Duration::from_secs(2);
/// How often a longer wait checks that the server still runs.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Dropping it ends whatever the server holds for it.
pub(super) struct Exchange {
    pub(super) connection: Arc<Connection>,
    pub(super) id: u64,
    answers: Answers,
}

impl Exchange {
    pub(super) fn open(
        connection: Arc<Connection>,
        request: &Request,
        chain: Option<&Chain>,
    ) -> Result<Self> {
        let (id, answers) = connection.register()?;
        chain.inspect(|chain| connection.describe(chain.namespace()));
        let exchange = Self { connection, id, answers };
        let tail = chain.map(encode).unwrap_or_default();
        exchange.connection.outbox.send_with(id, request, &tail, None).map(|()| exchange)
    }

    pub(super) fn send(&self, request: &Request) {
        self.connection.outbox.send(self.id, request);
    }

    /// The next answer. Dropping the future loses none.
    pub(super) async fn answer(&mut self, limit: Duration) -> Result<Answer> {
        if self.connection.outbox.is_inherited() {
            return Err(gone());
        }
        let outcome = tokio::select! {
            biased;
            answer = timeout(limit, self.answers.recv()) => answer.ok(),
            () = stops_answering(&self.connection) => None,
        };
        outcome.ok_or_else(silent).inspect_err(|_| self.connection.stall())?.ok_or_else(gone)?
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.connection.unregister(self.id);
    }
}

async fn stops_answering(connection: &Arc<Connection>) {
    loop {
        sleep(HEARTBEAT).await;
        let Ok(mut ping) = Exchange::open(connection.clone(), &Request::Ping {}, None) else {
            return;
        };
        if timeout(PROMPT, ping.answers.recv()).await.is_err() {
            return;
        }
    }
}
