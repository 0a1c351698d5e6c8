//! The connection of an order, over which each side waits for the other's next step.

use std::{mem::discriminant, os::fd::OwnedFd, path::Path, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::{net::UnixStream, time::timeout};

use super::{
    Inbox, NO_EXCHANGE, Outbox,
    orders::{Order, Step},
};
use crate::socket_path::{check_path, is_absent, unusable};

pub(crate) struct Channel {
    outbox: Arc<Outbox>,
    inbox: Inbox,
    files: Vec<OwnedFd>,
}

impl Channel {
    pub(crate) fn new(outbox: Arc<Outbox>, inbox: Inbox) -> Self {
        Self { outbox, inbox, files: Vec::new() }
    }

    /// Gives `order` to the server at `socket`, if there is one.
    pub(crate) async fn order(socket: &Path, order: &Order) -> Result<Option<Self>> {
        check_path(socket)?;
        let (outbox, inbox) = match UnixStream::connect(socket).await {
            Err(error) if is_absent(&error) => return Ok(None),
            stream => Outbox::open(stream.map_err(|error| unusable(socket, error))?),
        };
        outbox.send(NO_EXCHANGE, order);
        Ok(Some(Self::new(outbox, inbox)))
    }

    /// What does not fit the socket goes out during the next [`receive`](Self::receive).
    pub(crate) fn send(&self, step: &Step, files: impl IntoIterator<Item = OwnedFd>) {
        for file in files {
            let _ = self.outbox.send_with(NO_EXCHANGE, &Step::File {}, &[], Some(file));
        }
        self.outbox.send(NO_EXCHANGE, step);
    }

    /// Succeeds only if the other side can read `step`, even should it [hang up](Self::hang_up) now.
    pub(crate) fn commit(&self, step: &Step) -> Result<()> {
        self.outbox.send_now(NO_EXCHANGE, step)
    }

    pub(crate) fn fail(&self, error: &Error) {
        self.send(&Step::Error(error.clone().into()), []);
    }

    /// From now on the other side can send nothing. What it has sent can still be received.
    pub(crate) fn hang_up(&self) {
        self.outbox.hang_up();
    }

    /// The next step and its descriptors. The other side's error is an error here.
    pub(crate) async fn receive(&mut self, limit: Duration) -> Result<(Step, Vec<OwnedFd>)> {
        let outbox = self.outbox.clone();
        let write = async {
            outbox.write_behind().await;
            std::future::pending().await
        };
        let next = async {
            tokio::select! { step = self.next() => step, never = write => never }
        };
        timeout(limit, next).await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Timeout, format!("it has not answered in {limit:.0?}")))
        })
    }

    /// The descriptors of the next step, which has to be of the `expected` kind.
    pub(crate) async fn expect(&mut self, expected: Step, limit: Duration) -> Result<Vec<OwnedFd>> {
        let (step, files) = self.receive(limit).await?;
        (discriminant(&step) == discriminant(&expected))
            .then_some(files)
            .ok_or_else(Self::out_of_turn)
    }

    pub(crate) fn out_of_turn() -> Error {
        Error::new(ErrorKind::Incompatible, "it has sent a message out of turn")
    }

    /// Resolves once the other process has closed its end.
    pub(crate) async fn closed(mut self) {
        while let Ok(Some(_)) = self.inbox.next::<Step>().await {}
    }

    async fn next(&mut self) -> Result<(Step, Vec<OwnedFd>)> {
        let gone = || Error::new(ErrorKind::Io, "it has exited or hung up");
        let full = || Error::new(ErrorKind::Full, "no descriptor is left; raise ulimit -n");
        loop {
            match self.inbox.next().await?.ok_or_else(gone)?.body? {
                Step::File {} => self.files.push(self.inbox.take_file().ok_or_else(full)?),
                Step::Error(failure) => return Err(explain(failure.into())),
                step => return Ok((step, std::mem::take(&mut self.files))),
            }
        }
    }
}

fn explain(error: Error) -> Error {
    match error.to_string() == "the first message must be a hello" {
        true => Error::new(ErrorKind::Incompatible, "its kvrack is too old for this; restart it"),
        false => error,
    }
}
