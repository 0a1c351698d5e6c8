//! The two ways to a mock: by name from a config, and through a handle from a test.

use std::{fmt, sync::Arc, time::Duration};

use kvrack_backend::{
    Backend, Capability, Description, Factory, Info, Key, Result, Settings, Storage, async_trait,
};

use crate::{
    Fault, Gate, Op,
    backend::{Device, MockBackend},
    config::Config,
    records::Records,
};

/// The backend type `mock`. Every open gives a new, empty store.
#[derive(Clone, Copy, Debug, Default)]
pub struct MockFactory;

#[async_trait]
impl Factory for MockFactory {
    fn name(&self) -> &str {
        "mock"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Resize, Capability::Lending]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings, Storage::Memory)?.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let config = Config::read(settings, Storage::Memory)?;
        Ok(Arc::new(MockBackend::new(Arc::default(), Info::new(Storage::Memory), config)))
    }
}

/// A backend type that a test controls. A clone is another handle to the same mock.
///
/// Every open gives a backend over the same records, so it can stand for a disk across restarts.
/// Closing one of them fails its waiting calls as [`Closed`](kvrack_backend::ErrorKind::Closed).
#[derive(Clone)]
pub struct Mock {
    name: Arc<str>,
    storage: Storage,
    expiry: Option<Duration>,
    gives_headers: bool,
    id: u64,
    device: Arc<Device>,
}

impl Mock {
    /// An empty mock, which a config names as `type: <name>`.
    pub fn new(name: &str) -> Self {
        let device = Device { records: Records::with_undo().into(), ..Device::default() };
        let id = fastrand::u64(..);
        Self {
            name: name.into(),
            storage: Storage::Memory,
            expiry: None,
            gives_headers: false,
            id,
            device: Arc::new(device),
        }
    }

    /// The same mock, reporting [`Storage::Persistent`].
    #[must_use]
    pub fn persistent(self) -> Self {
        Self { storage: Storage::Persistent, ..self }
    }

    /// The same mock, reporting [`Storage::Shared`]. Managers that open it stand for hosts.
    #[must_use]
    pub fn shared(self) -> Self {
        Self { storage: Storage::Shared, ..self }
    }

    /// The same mock, reporting an [`expiry`](Info::expiry). It counts touches, and drops no record.
    #[must_use]
    pub fn expiring(self, expiry: Duration) -> Self {
        Self { expiry: Some(expiry), ..self }
    }

    /// The same mock, reporting that it [gives headers](Info::gives_headers).
    #[must_use]
    pub fn giving_headers(self) -> Self {
        Self { gives_headers: true, ..self }
    }

    /// Strikes every item of `op` with `fault`, until [`heal`](Self::heal).
    pub fn fail(&self, op: Op, fault: Fault) {
        self.device.script.lock().fail(op, None, fault);
    }

    /// Strikes the items of `op` that name `key` with `fault`, until [`heal`](Self::heal).
    pub fn fail_key(&self, op: Op, key: Key, fault: Fault) {
        self.device.script.lock().fail(op, Some(key), fault);
    }

    /// Clears all faults, and lets hung calls go on. The seeded faults of the options end for
    /// good, in backends that are opened later too.
    pub fn heal(&self) {
        self.device.script.lock().heal();
    }

    /// Holds every call of `op` from now on, until the gate opens. A held call then meets the
    /// faults that are set at that time.
    pub fn gate(&self, op: Op) -> Gate {
        self.device.script.lock().gate(op)
    }

    /// How many items of `op` have come, whether they failed, succeeded or still wait.
    pub fn count(&self, op: Op) -> u64 {
        self.device.script.lock().count(op)
    }

    /// The keys that have a record, sorted.
    pub fn keys(&self) -> Vec<Key> {
        self.device.records.lock().keys()
    }

    /// The length of all payloads together.
    pub fn used_bytes(&self) -> u64 {
        self.device.records.lock().used()
    }

    /// Flips a byte of a stored payload, and says whether there was one.
    pub fn damage(&self, key: Key) -> bool {
        self.device.records.lock().damage(&key)
    }

    /// Removes a record behind the manager's back, and says whether there was one.
    pub fn delete(&self, key: Key) -> bool {
        self.device.records.lock().delete(key)
    }

    /// Forgets every put and remove since the last flush.
    pub fn power_loss(&self) {
        self.device.records.lock().lose_power();
    }
}

#[async_trait]
impl Factory for Mock {
    fn name(&self) -> &str {
        &self.name
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::{Expiry, Headers, Lending, Resize};
        let with_headers: &[Capability] = match (self.expiry, self.storage) {
            (None, Storage::Shared) => &[Lending, Headers],
            (None, _) => &[Resize, Lending, Headers],
            (Some(_), Storage::Shared) => &[Expiry, Lending, Headers],
            (Some(_), _) => &[Expiry, Resize, Lending, Headers],
        };
        &with_headers[..with_headers.len() - usize::from(!self.gives_headers)]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings, self.storage)?.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let config = Config::read(settings, self.storage)?;
        let mut info = Info::new(self.storage);
        info.expiry = self.expiry;
        info.gives_headers = self.gives_headers;
        info.store_id = Some(format!("mock-{:016x}", self.id));
        Ok(Arc::new(MockBackend::new(self.device.clone(), info, config)))
    }
}

impl fmt::Debug for Mock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mock({:?}, {:?})", self.name, self.storage)
    }
}
