//! What one client has been given. It outlives the connection for as long as there are grants.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    sync::Arc,
};

use kvrack_backend::{Buffer, Error, Placement, Segment};
use kvrack_lock::Mutex;
use kvrack_manager::{Slot, service};
use kvrack_memory::Pool;

use super::{
    budget::{Budget, Charge},
    saved::{SavedAccount, SavedGrant},
};
use crate::{
    ClientStatus,
    protocol::{Grant, NO_EXCHANGE, Outbox, Reply},
    report::{Fields, MAX_NAMESPACES, abridge},
};

/// Each segment that is on its way takes a file descriptor.
const SEGMENTS_AT_ONCE: usize = 16;

pub(super) struct Account {
    pub(super) budget: Arc<Budget>,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    status: ClientStatus,
    grants: HashMap<u64, (Memory, Charge)>,
    granted: u64,
    /// The segments that the client has been sent.
    segments: BTreeMap<u64, Segment>,
    /// Those that it has been told to let go of. The pool counts each as held while this has it.
    retired: BTreeMap<u64, Segment>,
    /// The pool's capacity, as the client knows it.
    pool_bytes: u64,
    is_settled: bool,
    /// Why another client's flush has failed, since this one's last.
    loss: Option<Error>,
}

impl Books {
    fn send(&mut self, handle: Segment, pool: &Pool, outbox: &Outbox) -> Option<()> {
        let segment = handle.id();
        let warn = |error: &_| tracing::warn!("cannot pass a segment to a client: {error}");
        let file = pool.export(segment).inspect_err(warn).ok()?;
        outbox.send_with(NO_EXCHANGE, &Reply::Segment { segment }, &[], Some(file)).ok()?;
        self.segments.insert(segment, handle);
        Some(())
    }
}

/// What a grant gives access to.
pub(super) enum Memory {
    Chunk { index: usize, buffer: Buffer },
    Slot(Slot),
}

/// The memory of a paused client's grants. Like an account's, it is never freed by being dropped.
#[derive(Default)]
pub(super) struct Granted(pub(super) Vec<Memory>);

impl Drop for Granted {
    fn drop(&mut self) {
        self.0.drain(..).for_each(mem::forget);
    }
}

impl Memory {
    /// Its place in the pool, and its length.
    pub(super) fn placement(&self) -> (Option<Placement>, usize) {
        match self {
            Self::Chunk { buffer, .. } => (buffer.placement(), buffer.len()),
            Self::Slot(Slot { buffer, .. }) => (buffer.placement(), buffer.len()),
        }
    }

    fn index(&self) -> usize {
        let (Self::Chunk { index, .. } | Self::Slot(Slot { index, .. })) = self;
        *index
    }

    fn locate(&self, id: u64) -> Option<Grant> {
        let (index, (at, len)) = (self.index(), self.placement());
        at.map(|Placement { segment, offset, .. }| Grant { id, index, segment, offset, len })
    }

    fn segment(&self) -> Option<Segment> {
        match self {
            Self::Chunk { buffer, .. } => buffer.segment(),
            Self::Slot(slot) => slot.buffer.segment(),
        }
    }
}

impl Account {
    pub(super) fn new(status: ClientStatus, budget: Arc<Budget>, pool_bytes: u64) -> Self {
        Self { budget, books: Mutex::new(Books { status, pool_bytes, ..Books::default() }) }
    }

    /// Takes out all that the client has, for another account to go on with.
    pub(super) fn save(&self) -> (SavedAccount, Granted) {
        let books =
            mem::replace(&mut *self.books.lock(), Books { is_settled: true, ..Books::default() });
        let describe = |(id, (memory, _)): (u64, (Memory, Charge))| {
            let store = match &memory {
                Memory::Slot(slot) => Some(service::store_of(slot)),
                Memory::Chunk { .. } => None,
            };
            (SavedGrant { id, index: memory.index(), store }, memory)
        };
        let (grants, memory) = books.grants.into_iter().map(describe).unzip();
        let saved = SavedAccount {
            status: serde_json::to_string(&books.status).unwrap_or_default(),
            grants,
            granted: books.granted,
            segments: books.segments.into_keys().collect(),
            pool_bytes: books.pool_bytes,
            loss: books.loss.map(Into::into),
        };
        (saved, Granted(memory))
    }

    /// Undoes [`save`](Self::save). It also gives the client's segments that have retired meanwhile.
    pub(super) fn resume(
        saved: SavedAccount,
        mut memory: Granted,
        budget: Arc<Budget>,
        pool: &Pool,
    ) -> (Self, Vec<u64>) {
        let mut books = Books {
            status: serde_json::from_str(&saved.status).unwrap_or_default(),
            granted: saved.granted,
            pool_bytes: saved.pool_bytes,
            loss: saved.loss.map(Into::into),
            ..Books::default()
        };
        for (grant, memory) in saved.grants.iter().zip(memory.0.drain(..)) {
            let charge = budget.charge_anyway(memory.placement().1);
            books.grants.insert(grant.id, (memory, charge));
        }
        let mut retired = saved.segments;
        books.segments.extend(retired.iter().filter_map(|id| Some((*id, pool.segment(*id)?))));
        retired.retain(|id| !books.segments.contains_key(id));
        (Self { budget, books: Mutex::new(books) }, retired)
    }

    pub(super) fn status(&self) -> ClientStatus {
        let held = self.budget.held();
        let books = self.books.lock();
        ClientStatus {
            grants: books.grants.len() as u64,
            granted_bytes: held.bytes,
            capped_transfers: held.refusals,
            ..books.status.clone()
        }
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut ClientStatus)) {
        change(&mut self.books.lock().status);
    }

    pub(super) fn describe(&self, fields: &Fields) {
        let (fields, known) = (abridge(fields), &mut self.books.lock().status.namespaces);
        known.retain(|other| *other != fields);
        known.truncate(MAX_NAMESPACES - 1);
        known.insert(0, fields);
    }

    pub(super) fn note_loss(&self, loss: &Error) {
        self.books.lock().loss.get_or_insert_with(|| loss.clone());
    }

    pub(super) fn take_loss(&self) -> Option<Error> {
        self.books.lock().loss.take()
    }

    /// Books `memory` to the client, and sends the segment if the client lacks it.
    pub(super) fn grant(
        &self,
        (memory, charge): (Memory, Charge),
        pool: &Pool,
        outbox: &Outbox,
    ) -> Option<Grant> {
        let mut books = self.books.lock();
        let grant = memory.locate(books.granted).filter(|_| !books.is_settled)?;
        if !books.segments.contains_key(&grant.segment) {
            books.send(memory.segment()?, pool, outbox)?;
        }
        books.granted += 1;
        books.grants.insert(grant.id, (memory, charge));
        Some(grant)
    }

    /// Sends some of the segments that the client lacks.
    pub(super) fn send_segments(&self, pool: &Pool, outbox: &Outbox) {
        let (mut unsent, mut books) = (pool.segments(), self.books.lock());
        unsent.retain(|segment| !books.segments.contains_key(&segment.id()));
        for segment in unsent.into_iter().take(SEGMENTS_AT_ONCE) {
            books.send(segment, pool, outbox);
        }
    }

    pub(super) fn take_back(&self, grant: u64) -> Option<Memory> {
        self.books.lock().grants.remove(&grant).map(|(memory, _)| memory)
    }

    pub(super) fn forget_segment(&self, segment: u64) {
        let mut books = self.books.lock();
        books.segments.remove(&segment);
        books.retired.remove(&segment);
    }

    /// Tells the client of the segments that have left the pool, and of a new capacity.
    pub(super) fn follow_pool(&self, pool: &Pool, outbox: &Outbox) {
        let Books { segments, retired, pool_bytes, .. } = &mut *self.books.lock();
        for (segment, handle) in segments.extract_if(.., |id, _| !pool.has_segment(*id)) {
            outbox.send(NO_EXCHANGE, &Reply::Retired { segment });
            retired.insert(segment, handle);
        }
        let bytes = pool.capacity();
        if mem::replace(pool_bytes, bytes) != bytes {
            outbox.send(NO_EXCHANGE, &Reply::Pool { bytes });
        }
    }

    /// Ends every grant, which is safe only once the client can touch none.
    pub(super) fn settle(&self) {
        let mut books = self.books.lock();
        books.is_settled = true;
        books.grants.clear();
    }
}

impl Drop for Account {
    /// A server that stops has not seen its clients let go, so their memory must never be reused.
    fn drop(&mut self) {
        self.books.get_mut().grants.drain().for_each(mem::forget);
    }
}
