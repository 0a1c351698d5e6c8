//! An open backend with its settings, and the calls to it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use kvrack_audit::Audited;
use kvrack_backend::{
    Backend, Buffer, Error, ErrorKind, Header, Info, Key, Record, Result, Storage, show_size,
};
use kvrack_chunk::{Codec, Owner};
use kvrack_config::{Quotas, Share, WriteMode};
use tokio::runtime::Handle;

use super::{
    deadline::{Outcome, within},
    segments::Segments,
};

/// The key of the record that a probe writes and removes. No chunk has it.
pub(crate) const PROBE_KEY: Key = Key::new([0; 32]);

/// Stands in where a name depends on no owner, and for the owner of the marks.
pub(super) const NO_OWNER: Owner = Owner { model: u64::MAX, tenant: u64::MAX };

const PIN_LIMIT: Share = Share::Percent(25.0);
const WIPING_TIME: Duration = Duration::from_secs(300);

/// What is known of a tier without the lock.
pub(crate) struct Tier {
    pub(crate) name: Arc<str>,
    pub(crate) type_name: String,
    pub(crate) backend: Arc<dyn Backend>,
    /// The same backend, if the tier is audited.
    pub(crate) audited: Option<Arc<Audited>>,
    /// That of the backend, less what the codec rules out.
    pub(crate) info: Info,
    pub(crate) codec: Codec,
    /// The command that converts the tier's records to its codec.
    pub(crate) migrate_command: String,
    /// It changes only under the lock.
    pub(crate) capacity: AtomicU64,
    pub(crate) quotas: Option<Quotas>,
    pub(crate) pin_limit: Option<Share>,
    pub(crate) write: WriteMode,
    /// In bytes a day.
    pub(crate) write_budget: Option<u64>,
    pub(crate) ttl: Option<Duration>,
    pub(crate) timeout: Duration,
    pub(crate) lookup_timeout: Duration,
    /// Whether no chunk is ever written to it, as none is to peers.
    pub(crate) read_only: bool,
    pub(crate) is_peers: bool,
    pub(crate) segments: Arc<Segments>,
    pub(crate) runtime: Handle,
}

impl Tier {
    /// Whether it keeps the pool's own buffers. Such a tier has no queue, and cannot fail.
    pub(crate) fn is_ram(&self) -> bool {
        self.info.storage == Storage::Pool
    }

    pub(crate) fn is_persistent(&self) -> bool {
        self.info.storage == Storage::Persistent
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.info.storage == Storage::Shared
    }

    /// Whether other hosts hear of this host's clears through it.
    pub(crate) fn publishes_marks(&self) -> bool {
        self.is_shared() && (self.is_peers || !self.read_only)
    }

    /// Whether it is this host's own, and lies outside the pool.
    pub(crate) fn is_local_store(&self) -> bool {
        !self.is_ram() && !self.is_shared()
    }

    /// Whether the index knows all its records, and their first bytes can be read in place.
    pub(crate) fn can_be_listed(&self) -> bool {
        self.info.lends_records && !self.is_shared()
    }

    pub(crate) fn max_batch(&self) -> usize {
        self.info.max_batch.max(1)
    }

    /// Whether it could ever take a chunk of `len` bytes.
    pub(crate) fn fits(&self, len: usize) -> bool {
        let footprint = self.info.footprint;
        !self.read_only
            && len <= self.info.max_payload
            && footprint.of(len).saturating_add(footprint.fixed) <= self.capacity()
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed)
    }

    /// The most bytes that pins may hold, at this capacity. kvrack evicts nothing from a shared tier,
    /// so it cannot keep anything there either.
    pub(crate) fn pin_limit(&self, capacity: u64) -> u64 {
        let limit = self.pin_limit.unwrap_or(PIN_LIMIT).of(capacity).min(capacity);
        if self.is_shared() { 0 } else { limit }
    }

    pub(crate) fn set_capacity(&self, capacity: u64) {
        self.capacity.store(capacity, Relaxed);
    }

    pub(crate) fn check_capacity(&self, capacity: u64) -> Result<()> {
        let least = self.info.footprint.of(1).saturating_add(self.info.footprint.fixed);
        match self.is_shared() || least <= capacity {
            true => Ok(()),
            false => Err(Error::config(format!(
                "capacity: it leaves no room for a chunk; give at least {}",
                show_size(least)
            ))),
        }
    }

    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("tier {:?}", self.name))
    }

    /// For a store of its own that holds what the config has no key for.
    pub(crate) fn lacks_key(&self) -> Error {
        let message = format!(
            "it holds records that are encrypted with a key that encryption.key_files does not \
             list; add that key, or run `{} --clear` to erase them",
            self.migrate_command
        );
        Error::new(ErrorKind::Incompatible, message)
    }

    /// Has a RAM tier keep a buffer, in place of any that it has under this key.
    pub(crate) fn keep(&self, key: Key, payload: Buffer) {
        let (backend, record) =
            (self.backend.clone(), Record { key, header: Header::default(), payload });
        self.start(async move { drop(backend.put(vec![record]).await) });
    }

    /// Has a RAM tier let go of a buffer.
    pub(crate) fn release(&self, key: Key) {
        let backend = self.backend.clone();
        self.start(async move { drop(backend.remove(vec![key]).await) });
    }

    /// A RAM tier's buffer, unseen by an audit, whose `peek` lines stand for hits.
    pub(crate) fn peek_unaudited(&self, key: &Key) -> Option<Buffer> {
        self.audited.as_ref().map_or(&self.backend, |audited| &audited.inner).peek(key)
    }

    /// A call to a RAM tier takes effect in its first poll. Only an audit has more to do after that.
    fn start(&self, call: impl Future<Output = ()> + Send + 'static) {
        let mut call = Box::pin(call);
        if call.as_mut().now_or_never().is_none() {
            self.runtime.spawn(call);
        }
    }

    /// Whether it answers at all.
    pub(crate) async fn ping(&self) -> Result<()> {
        self.contains(vec![PROBE_KEY]).await.result.into_iter().try_for_each(|it| it.map(drop))
    }

    pub(crate) async fn contains(&self, keys: Vec<Key>) -> Outcome<Vec<Result<Option<usize>>>> {
        self.batch(keys.len(), |backend| async move { Ok(backend.contains(keys).await) }).await
    }

    /// Removes records from a tier that is not shared, under every name that they may have.
    pub(crate) async fn remove(&self, keys: Vec<Key>) -> Outcome<Vec<Result<()>>> {
        let codec = self.codec.clone();
        self.batch(keys.len(), |backend| async move {
            let names = |which| {
                let name =
                    |&key| if key == PROBE_KEY { key } else { codec.name(which, key, NO_OWNER) };
                keys.iter().map(name).collect()
            };
            let mut results = backend.remove(names(0)).await;
            for which in 1..codec.names() {
                let more = backend.remove(names(which)).await;
                results = results.into_iter().zip(more).map(|(a, b)| a.and(b)).collect();
            }
            Ok(results)
        })
        .await
    }

    /// Removes records that the index does not know, by their names in the backend.
    pub(crate) async fn remove_names(&self, names: &[Key]) -> Result<()> {
        for batch in names.chunks(self.max_batch()).map(<[Key]>::to_vec) {
            let call = self.batch(batch.len(), |it| async move { Ok(it.remove(batch).await) });
            call.await.result.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    /// Erases what removed records have left. That takes as long as there is to erase, so the
    /// tier's deadline does not hold for it.
    pub(crate) async fn wipe(&self) -> Result<()> {
        let backend = self.backend.clone();
        within(self.timeout.max(WIPING_TIME), async move { backend.wipe().await }).await.result
    }

    /// Makes a call under the tier's deadline.
    pub(crate) async fn call<T, F>(
        &self,
        call: impl FnOnce(Arc<dyn Backend>) -> F,
    ) -> Outcome<Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        within(self.timeout, call(self.backend.clone())).await
    }

    /// Makes a call for several `items`, and gives exactly one result for each, whatever happens.
    pub(crate) async fn batch<T, F>(
        &self,
        items: usize,
        call: impl FnOnce(Arc<dyn Backend>) -> F,
    ) -> Outcome<Vec<Result<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<Vec<Result<T>>>> + Send + 'static,
    {
        let Outcome { result, time, overdue } = self.call(call).await;
        let error = match result {
            Ok(results) if results.len() == items => {
                return Outcome { result: results, time, overdue };
            }
            Ok(results) => {
                let message =
                    format!("the backend gave {} results for {items} items", results.len());
                Error::new(ErrorKind::Internal, message)
            }
            Err(error) => error,
        };
        Outcome { result: (0..items).map(|_| Err(error.clone())).collect(), time, overdue }
    }
}
