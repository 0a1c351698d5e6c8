//! One round through a backend or through its bare client, with as many chunks in flight.

use std::{array, sync::Arc};

use kvrack_backend::{
    Backend, Buffer, BufferMut, Error, ErrorKind, Header, Key, Read, Record, Result,
};
use tokio::task::JoinSet;

use crate::cli::{
    bench::{chunks::Chunks, harness::timed},
    interrupt::Interrupt,
    outcome::{damaged, gravest},
};

pub(super) enum Client {
    Backend(Arc<dyn Backend>),
    BareS3(Box<kvrack_s3::Baseline>),
    BareValkey(kvrack_valkey::Baseline),
}

impl Client {
    /// The seconds to write every chunk and to read it back. Then it removes them.
    pub(super) async fn round(
        self: &Arc<Self>,
        chunks: &Chunks,
        in_flight: usize,
        interrupt: &Interrupt,
    ) -> Result<[f64; 2]> {
        let new_key = |_| Key::new(array::from_fn(|_| fastrand::u8(..)));
        let (keys, mut spent) = (Vec::from_iter(chunks.sources.iter().map(new_key)), [0.0; 2]);
        let moved = async {
            let puts = keys.iter().zip(&chunks.sources);
            let puts = puts.map(|(key, source)| self.clone().put(*key, source.clone()));
            let (_, write) = timed(concurrently(in_flight, puts, Some(interrupt))).await?;
            let gets = keys.iter().zip(chunks.targets.take());
            let gets = gets.map(|(key, target)| self.clone().get(*key, target));
            let (filled, read) = timed(concurrently(in_flight, gets, Some(interrupt))).await?;
            spent = [write.wall, read.wall];
            chunks.check(filled)
        };
        let moved = moved.await;
        let removed =
            concurrently(in_flight, keys.iter().map(|key| self.clone().remove(*key)), None).await;
        gravest([moved, removed.map(drop)]).map(|()| spent)
    }

    pub(super) async fn close(&self) -> Result<()> {
        if let Self::Backend(backend) = self { backend.close().await } else { Ok(()) }
    }

    async fn put(self: Arc<Self>, key: Key, payload: Buffer) -> Result<()> {
        match &*self {
            Self::Backend(backend) => {
                let record = Record { key, header: Header::default(), payload };
                backend.put(vec![record]).await.into_iter().collect()
            }
            Self::BareS3(client) => client.put(&key.to_string(), payload).await,
            Self::BareValkey(client) => client.put(&key.to_string(), payload).await,
        }
    }

    async fn get(self: Arc<Self>, key: Key, mut into: BufferMut) -> Result<BufferMut> {
        match &*self {
            Self::Backend(backend) => {
                let found = backend.get(vec![Read { key, into }]).await.pop().transpose()?;
                let missing = || damaged("the store has lost a chunk; lower --data".into());
                into = found.flatten().ok_or_else(missing)?.buffer;
            }
            Self::BareS3(client) => client.get(&key.to_string(), into.bytes_mut()?).await?,
            Self::BareValkey(client) => client.get(&key.to_string(), into.bytes_mut()?).await?,
        }
        Ok(into)
    }

    async fn remove(self: Arc<Self>, key: Key) -> Result<()> {
        match &*self {
            Self::Backend(backend) => backend.remove(vec![key]).await.into_iter().collect(),
            Self::BareS3(client) => client.remove(&key.to_string()).await,
            Self::BareValkey(client) => client.remove(&key.to_string()).await,
        }
    }
}

/// Keeps `in_flight` calls going, and gives their results in order. After a failure or an interrupt
/// it starts no more, and waits for those that have begun.
async fn concurrently<T: Send + 'static>(
    in_flight: usize,
    calls: impl Iterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
    interrupt: Option<&Interrupt>,
) -> Result<Vec<T>> {
    let (mut calls, mut running, mut done) = (calls.enumerate(), JoinSet::new(), Vec::new());
    let mut outcome = Ok(());
    loop {
        if let Some(interrupt) = interrupt {
            outcome = outcome.and(interrupt.clone().unless(async { Ok(()) }).await);
        }
        let room = if outcome.is_ok() { in_flight - running.len() } else { 0 };
        for (index, call) in calls.by_ref().take(room) {
            running.spawn(async move { call.await.map(|value| (index, value)) });
        }
        let Some(ended) = running.join_next().await else { break };
        let ended = ended.map_err(|panic| Error::new(ErrorKind::Internal, panic.to_string()));
        outcome = outcome.and(ended.flatten().map(|result| done.push(result)));
    }
    done.sort_unstable_by_key(|(index, _)| *index);
    outcome.map(|()| done.into_iter().map(|(_, value)| value).collect())
}
