//! An open mock. A call passes gates, draws its faults, waits, and only then does its work.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{
    Backend, BufferMut, Cursor, Error, ErrorKind, Found, Header, Info, Key, Listing, Page, Read,
    Record, Result, Storage, async_trait,
};
use kvrack_lock::Mutex;

use crate::{
    Fault, Op,
    config::Config,
    fault::flip,
    gate::Barrier,
    records::{Records, Stored},
    script::Script,
};

/// The faults that strike one item.
type Faults = Vec<Fault>;

/// What a handle shares with every backend opened from it.
#[derive(Default)]
pub(crate) struct Device {
    pub(crate) records: Mutex<Records>,
    pub(crate) script: Mutex<Script>,
}

pub(crate) struct MockBackend {
    device: Arc<Device>,
    info: Info,
    config: Config,
    random: Mutex<fastrand::Rng>,
    /// The tier's. It is locked before the records.
    capacity: Mutex<u64>,
    /// Opens when the backend is closed.
    end: Barrier,
}

impl MockBackend {
    pub(crate) fn new(device: Arc<Device>, mut info: Info, config: Config) -> Self {
        info.resizable = info.storage != Storage::Shared;
        info.lends_records = config.lends;
        Self {
            device,
            info,
            random: Mutex::new(fastrand::Rng::with_seed(config.seed)),
            capacity: Mutex::new(config.capacity),
            end: Barrier::default(),
            config,
        }
    }

    /// Waits as long as a call must. Each item then fails, or goes ahead with these faults.
    async fn admit(&self, op: Op, keys: &[Option<Key>], bytes: usize) -> Vec<Result<Faults>> {
        let fail_if_struck = |faults: Faults| match faults.contains(&Fault::Error) {
            true => Err(Error::new(ErrorKind::Io, format!("the mock failed a {op:?}, as told"))),
            false => Ok(faults),
        };
        tokio::select! {
            biased;
            // A held call must not reach records that have since been opened again.
            () = self.end.opened() => {
                vec![Err(Error::new(ErrorKind::Closed, "the mock is closed")); keys.len()]
            }
            faults = self.wait(op, keys, bytes) => faults.into_iter().map(fail_if_struck).collect(),
        }
    }

    async fn admit_keys(&self, op: Op, keys: &[Key]) -> Vec<Result<Faults>> {
        self.admit(op, &keys.iter().copied().map(Some).collect::<Vec<_>>(), 0).await
    }

    async fn admit_keyless(&self, op: Op) -> Result<()> {
        self.admit(op, &[None], 0).await.into_iter().try_for_each(|item| item.map(drop))
    }

    async fn wait(&self, op: Op, keys: &[Option<Key>], bytes: usize) -> Vec<Faults> {
        let gates = self.device.script.lock().arrive(op, keys.len() as u64);
        for gate in gates {
            gate.opened().await;
        }
        // Drawn after the gates, so that a test can choose the fate of a call that it holds.
        let (faults, hang) = {
            let script = self.device.script.lock();
            let faults: Vec<_> = keys.iter().map(|&key| self.draw(&script, op, key)).collect();
            (faults, script.hang.clone())
        };
        let strikes = |fault| faults.iter().any(|item| item.contains(&fault));
        if strikes(Fault::Hang) {
            hang.opened().await;
        }
        let late_by = if strikes(Fault::Late) { self.config.late_by } else { Duration::ZERO };
        let delay = self.config.latency + late_by;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let link = if op == Op::Put { &self.config.writes } else { &self.config.reads };
        if let Some(link) = link.as_ref().filter(|_| bytes > 0) {
            link.carry(bytes).await;
        }
        faults
    }

    /// Seeded faults spare scans and flushes, so that a faulty tier still starts and stops.
    fn draw(&self, script: &Script, op: Op, key: Option<Key>) -> Faults {
        let seeded = key.is_some() && !script.healed;
        let mut random = self.random.lock();
        let drawn =
            self.config.chances.iter().filter(|(_, chance)| seeded && random.f64() < *chance);
        drawn.map(|&(fault, _)| fault).chain(script.faults(op, key)).collect()
    }

    fn write(&self, record: Record, faults: Faults) -> Result<()> {
        let mut payload = Arc::from(record.payload.bytes()?);
        if faults.contains(&Fault::Damage) {
            flip(Arc::make_mut(&mut payload));
        }
        let stored = Stored { header: record.header, payload };
        let capacity = self.capacity.lock();
        self.device.records.lock().put(record.key, stored, self.config.device.unwrap_or(*capacity))
    }

    /// A record, as these faults leave it.
    fn fetch(&self, key: &Key, faults: Faults) -> Option<(Header, Arc<[u8]>)> {
        let Stored { header, mut payload } = self.device.records.lock().get(key).cloned()?;
        if faults.contains(&Fault::ShortRead) {
            payload = payload[..payload.len() / 2].into();
        }
        if faults.contains(&Fault::Damage) {
            flip(Arc::make_mut(&mut payload));
        }
        Some((header, payload))
    }

    fn read(&self, read: Read, faults: Faults) -> Result<Option<Found>> {
        let record = self.fetch(&read.key, faults);
        record.map(|(header, payload)| read.fill(header, &payload)).transpose()
    }

    /// A loan is a get into a buffer of its own, so the same gates and faults apply.
    fn lend_copy(&self, key: Key, faults: Faults) -> Result<Option<Record>> {
        if !self.config.lends {
            return Err(Error::new(ErrorKind::Unsupported, "the mock lends only with `lends`"));
        }
        let Some((header, payload)) = self.fetch(&key, faults) else { return Ok(None) };
        let mut copy = BufferMut::zeroed(payload.len());
        copy.bytes_mut()?.copy_from_slice(&payload);
        Ok(Some(Record { key, header, payload: copy.seal() }))
    }
}

#[async_trait]
impl Backend for MockBackend {
    fn info(&self) -> Info {
        self.info.clone()
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let keys: Vec<_> = records.iter().map(|record| Some(record.key)).collect();
        let bytes = records.iter().map(|record| record.payload.len()).sum();
        let admitted = self.admit(Op::Put, &keys, bytes).await;
        records.into_iter().zip(admitted).map(|(record, item)| self.write(record, item?)).collect()
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let keys: Vec<_> = reads.iter().map(|read| Some(read.key)).collect();
        let bytes = reads.iter().map(|read| self.device.records.lock().len_of(&read.key)).sum();
        let admitted = self.admit(Op::Get, &keys, bytes).await;
        reads.into_iter().zip(admitted).map(|(read, item)| self.read(read, item?)).collect()
    }

    async fn borrow(&self, keys: Vec<Key>) -> Vec<Result<Option<Record>>> {
        let admitted = self.admit_keys(Op::Get, &keys).await;
        keys.into_iter().zip(admitted).map(|(key, item)| self.lend_copy(key, item?)).collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let admitted = self.admit_keys(Op::Contains, &keys).await;
        let records = self.device.records.lock();
        let len = |key| records.get(key).map(|stored| stored.payload.len());
        keys.iter().zip(admitted).map(|(key, item)| item.map(|_| len(key))).collect()
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        if !self.info.gives_headers {
            let error = Error::new(ErrorKind::Unsupported, "this mock gives no headers");
            return vec![Err(error); keys.len()];
        }
        let admitted = self.admit_keys(Op::Contains, &keys).await;
        let records = self.device.records.lock();
        let list = |key| {
            let Stored { header, payload } = records.get(&key)?;
            Some(Listing { key, header: header.clone(), len: payload.len() })
        };
        keys.into_iter().zip(admitted).map(|(key, item)| item.map(|_| list(key))).collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        let admitted = self.admit_keys(Op::Remove, &keys).await;
        let mut records = self.device.records.lock();
        keys.iter().zip(admitted).map(|(key, item)| item.map(|_| records.remove(*key))).collect()
    }

    async fn touch(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.admit_keys(Op::Touch, &keys).await.into_iter().map(|item| item.map(drop)).collect()
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.admit_keyless(Op::Scan).await?;
        Ok(self.device.records.lock().page(&cursor))
    }

    async fn flush(&self) -> Result<()> {
        self.admit_keyless(Op::Flush).await?;
        self.device.records.lock().flush();
        Ok(())
    }

    async fn wipe(&self) -> Result<()> {
        self.admit_keyless(Op::Wipe).await
    }

    async fn resize(&self, new: u64) -> Result<()> {
        self.admit_keyless(Op::Resize).await?;
        let mut capacity = self.capacity.lock();
        let used = self.device.records.lock().used();
        let problem = match self.config.device {
            Some(device) if new > device.max(*capacity) => format!("the mock has only {device}"),
            _ if used > new => format!("{used} are in use"),
            _ => {
                *capacity = new;
                return Ok(());
            }
        };
        Err(Error::new(ErrorKind::Full, format!("cannot resize to {new} bytes: {problem}")))
    }

    async fn close(&self) -> Result<()> {
        self.end.open();
        Ok(())
    }
}
