//! The simulated backends: `disk`, which is persistent, and `shared`, which other hosts change too.

use std::{ops::Bound, sync::Arc};

use kvrack_backend::{
    Backend, Cursor, Description, Error, ErrorKind, Factory, Found, Hint, Info, Key, Listing, Page,
    Read, Record, Result, Settings, Storage, async_trait,
};

use crate::{
    calls::{CallId, Device, Op},
    catalog::{CATALOG, Generation, RecordId, generation_of},
    faults::Fault,
    medium::Stored,
    oracle,
    setup::DISK_FOOTPRINT,
    tally::Count,
    world::{Handle, World},
};

const SCAN_PAGE: usize = 48;

#[derive(Clone)]
pub(crate) struct Simulated {
    world: Handle,
    device: Device,
    info: Info,
}

/// One item of a call, and what became of it.
pub(crate) struct Item {
    call: CallId,
    /// `None` for a probe, and for a call that has no keys.
    pub(crate) record: Option<RecordId>,
    /// What is to go wrong with its bytes on their way out.
    read_fault: Option<Fault>,
    pub(crate) error: Option<ErrorKind>,
    /// Whether a call found it damaged or lost, or damaged it.
    pub(crate) is_spoiled: bool,
    /// That of the payload which a read gave.
    pub(crate) generation: Option<Generation>,
}

impl Simulated {
    pub(crate) fn new(world: &Handle, device: Device) -> Self {
        let setup = world.lock().life.setup;
        let is_disk = device == Device::Disk;
        let mut info = Info::new(if is_disk { Storage::Persistent } else { Storage::Shared });
        info.max_batch = setup.max_batch;
        if is_disk {
            info.footprint = DISK_FOOTPRINT;
            info.resizable = true;
            info.lends_records = setup.disk_lends;
        } else {
            info.expiry = setup.shared.and_then(|shared| shared.expiry);
        }
        Self { world: world.clone(), device, info }
    }

    /// Parks until the scheduler lets the call take `effect` on each key, and again until it lets
    /// it answer. A call that has no keys has one item, with `None`.
    async fn call<T>(
        &self,
        op: Op,
        keys: Vec<Option<Key>>,
        mut effect: impl FnMut(&mut World, usize, &mut Item) -> Result<T>,
    ) -> Vec<Result<T>> {
        let records: Vec<_> = keys.iter().map(|key| CATALOG.find(key.as_ref()?)).collect();
        let (call, gate) = self.world.lock().begin_call(self.device, op, &records);
        gate.await.unwrap();

        let (mut items, mut results) = (Vec::new(), Vec::new());
        let gate = {
            let world = &mut *self.world.lock();
            let (fault, gate) = world.take_effect(call);
            for (position, record) in records.into_iter().enumerate() {
                let spoilers = [Fault::DamagedRead(position), Fault::ShortRead(position)];
                let read_fault = fault.filter(|fault| spoilers.contains(fault));
                let mut item = Item {
                    call,
                    record,
                    read_fault,
                    error: None,
                    is_spoiled: false,
                    generation: None,
                };
                let failure = |kind| Err(Error::new(kind, "a simulated fault"));
                let result = match fault {
                    Some(Fault::ErrorBefore) => failure(ErrorKind::Io),
                    Some(Fault::ItemError(at)) if at == position => failure(ErrorKind::Io),
                    Some(Fault::Full(from)) if from <= position => failure(ErrorKind::Full),
                    Some(Fault::ErrorAfter) => {
                        effect(world, position, &mut item).and(failure(ErrorKind::Io))
                    }
                    _ => effect(world, position, &mut item),
                };
                item.error = result.as_ref().err().map(Error::kind);
                items.push(item);
                results.push(result);
            }
            gate
        };
        gate.await.unwrap();
        self.world.lock().answer(call, &items);
        results
    }

    async fn call_once<T>(
        &self,
        op: Op,
        mut effect: impl FnMut(&mut World) -> Result<T>,
    ) -> Result<T> {
        self.call(op, vec![None], |world, _, _| effect(world)).await.remove(0)
    }

    fn write(&self, world: &mut World, key: Key, stored: Option<Stored>, item: &Item) {
        if let Some(record) = item.record {
            oracle::before_write(world, self.device, record, stored.as_ref());
        }
        let is_put = stored.is_some();
        world.medium(self.device).write(item.call, key, stored);
        if self.device == Device::Disk && is_put && item.record.is_some() {
            oracle::check_disk_contents(world);
        }
    }

    fn read(&self, world: &mut World, key: &Key, item: &mut Item) -> Option<Stored> {
        let medium = world.medium(self.device);
        item.is_spoiled = medium.is_spoiled(key);
        let stored = medium.live.get(key)?.clone();
        let stored = match item.read_fault.filter(|_| !stored.is_damaged) {
            Some(Fault::DamagedRead(_)) => {
                world.tally.note(Count::DamagedRead);
                stored.damaged(&mut world.random)
            }
            Some(_) => {
                world.tally.note(Count::ShortRead);
                stored.truncated(&mut world.random)
            }
            None => stored,
        };
        item.is_spoiled = stored.is_damaged;
        item.generation = item.record.and_then(|record| generation_of(record, &stored.payload));
        Some(stored)
    }
}

fn each(keys: &[Key]) -> Vec<Option<Key>> {
    keys.iter().copied().map(Some).collect()
}

#[async_trait]
impl Factory for Simulated {
    fn name(&self) -> &str {
        if self.device == Device::Disk { "disk" } else { "shared" }
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Description::new(self.info.storage, settings.options()?.finish()?))
    }

    async fn open(&self, _: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Backend for Simulated {
    fn info(&self) -> Info {
        self.info.clone()
    }

    // A buffer is touched only when its call takes effect, so one that is reused early shows.
    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let keys = records.iter().map(|record| Some(record.key)).collect();
        let put = |world: &mut World, position: usize, item: &mut Item| {
            let Record { key, header, payload } = &records[position];
            let (header, payload) = (header.clone(), payload.bytes()?.into());
            self.write(world, *key, Some(Stored { header, payload, is_damaged: false }), item);
            Ok(())
        };
        self.call(Op::Put, keys, put).await
    }

    async fn get(&self, mut reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let keys = reads.iter().map(|read| Some(read.key)).collect();
        let get = |world: &mut World, position: usize, item: &mut Item| {
            let read = &mut reads[position];
            let Some(stored) = self.read(world, &read.key, item) else { return Ok(None) };
            let len = stored.payload.len();
            read.check_fits(len)?;
            read.into.bytes_mut()?[..len].copy_from_slice(&stored.payload);
            Ok(Some((stored.header, len)))
        };
        let results = self.call(Op::Get, keys, get).await;
        let answer = |(result, read): (Result<Option<_>>, Read)| {
            Ok(result?.map(|(header, len)| Found { header, buffer: read.into, len }))
        };
        results.into_iter().zip(reads).map(answer).collect()
    }

    async fn borrow(&self, keys: Vec<Key>) -> Vec<Result<Option<Record>>> {
        let borrow = |world: &mut World, position: usize, item: &mut Item| {
            let key = keys[position];
            // Only a record's first loan is promised to be checked.
            let is_first = world.medium(self.device).lent.insert(key);
            item.read_fault = item.read_fault.filter(|_| is_first);
            let lend = |Stored { header, payload, .. }| Record {
                key,
                header,
                payload: payload.to_vec().into(),
            };
            Ok(self.read(world, &key, item).map(lend))
        };
        self.call(Op::Borrow, each(&keys), borrow).await
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let len = |world: &mut World, position: usize, item: &mut Item| {
            let (medium, key) = (world.medium(self.device), &keys[position]);
            let len = medium.live.get(key).map(|it| it.payload.len());
            item.is_spoiled = len.is_none() && medium.is_spoiled(key);
            Ok(len)
        };
        self.call(Op::Contains, each(&keys), len).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        let remove = |world: &mut World, position: usize, item: &mut Item| {
            self.write(world, keys[position], None, item);
            Ok(())
        };
        self.call(Op::Remove, each(&keys), remove).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        let after =
            cursor.0.try_into().map_or(Bound::Unbounded, |it| Bound::Excluded(Key::new(it)));
        let page = |world: &mut World| {
            let records = world.medium(self.device).live.range((after, Bound::Unbounded));
            let list = |(key, stored): (&Key, &Stored)| Listing {
                key: *key,
                header: stored.header.clone(),
                len: stored.payload.len(),
            };
            let listings: Vec<_> = records.take(SCAN_PAGE).map(list).collect();
            let next = listings.get(SCAN_PAGE - 1).map(|last| Cursor(last.key.as_bytes().into()));
            Ok(Page { listings, next })
        };
        self.call_once(Op::Scan, page).await
    }

    async fn flush(&self) -> Result<()> {
        // The contract covers only the calls that had answered when this one began.
        let (first_later, running): (_, Vec<_>) = {
            let world = self.world.lock();
            (world.next_call, world.life.calls.iter().map(|call| call.id).collect())
        };
        let flush = |world: &mut World| {
            world.medium(self.device).flush(|call| call < first_later && !running.contains(&call));
            Ok(())
        };
        self.call_once(Op::Flush, flush).await
    }

    async fn resize(&self, capacity: u64) -> Result<()> {
        let resize = |world: &mut World| {
            let records = world.disk.live.values().map(|it| DISK_FOOTPRINT.of(it.payload.len()));
            match DISK_FOOTPRINT.fixed + records.sum::<u64>() <= capacity {
                true => Ok(()),
                false => Err(Error::new(ErrorKind::Full, "the records do not fit")),
            }
        };
        self.call_once(Op::Resize, resize).await
    }

    async fn touch(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.call(Op::Touch, each(&keys), |_, _, _| Ok(())).await
    }

    async fn hint(&self, _: Vec<Key>, _: Hint) -> Result<()> {
        self.call_once(Op::Hint, |_| Ok(())).await
    }

    async fn close(&self) -> Result<()> {
        self.call_once(Op::Close, |_| Ok(())).await
    }
}
