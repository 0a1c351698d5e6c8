//! The state that the scheduler, the clients and the simulated backends share.

use std::{fmt, sync::Arc};

use fastrand::Rng;
use kvrack_backend::BufferMut;
use kvrack_chunk::{Chunk, Codec, Origin, shared_key};
use kvrack_lock::Mutex;
use kvrack_manager::Manager;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use crate::{
    backend::Item,
    calls::{Call, CallId, Device, Op},
    catalog::{CATALOG, PROMPT_CHUNKS, RecordId, payload},
    clients::ClientId,
    faults::{Fault, FaultRates},
    medium::{Medium, Stored},
    oracle::{self, Capacities, Clears, Durability, Leases},
    setup::{Ending, Setup, one_of},
    tally::{Count, Tally},
    trace::Trace,
};

/// Simulated time since the start of a life. It begins at 1, so that 0 can stand for never.
///
/// It moves only when every task is idle. So if one event has an earlier time than another, the
/// manager had dealt with the first before the second came.
pub(crate) type Millis = u64;

/// The lock is never contended, and never held across a call to the manager.
pub(crate) type Handle = Arc<Mutex<World>>;

pub(crate) struct World {
    pub(crate) random: Rng,
    pub(crate) trace: Trace,
    pub(crate) tally: Tally,
    pub(crate) disk: Medium,
    pub(crate) shared: Medium,
    pub(crate) clears: Clears,
    pub(crate) durability: Durability,
    pub(crate) next_call: CallId,
    pub(crate) life: Life,
}

/// What ends with one manager's process.
pub(crate) struct Life {
    pub(crate) setup: Setup,
    start: Instant,
    /// `None` until it has opened.
    pub(crate) manager: Option<Manager>,
    pub(crate) is_closing: bool,
    pub(crate) calls: Vec<Call>,
    pub(crate) call_began: Arc<Notify>,
    pub(crate) last_answer: Millis,
    /// By device.
    pub(crate) fault_rates: [FaultRates; 2],
    /// The clients that wait to take their next step.
    pub(crate) turns: Vec<(ClientId, oneshot::Sender<()>)>,
    pub(crate) leases: Leases,
    pub(crate) capacities: Capacities,
}

impl Life {
    fn new(setup: Setup) -> Self {
        Self {
            setup,
            start: Instant::now(),
            manager: None,
            is_closing: false,
            calls: Vec::new(),
            call_began: Arc::default(),
            last_answer: 0,
            fault_rates: Default::default(),
            turns: Vec::new(),
            leases: Leases::new(),
            capacities: Capacities::new(&setup),
        }
    }
}

impl World {
    pub(crate) fn new(seed: u64, printed_steps: usize) -> Handle {
        let mut random = Rng::with_seed(seed);
        Arc::new(Mutex::new(Self {
            // The first life takes its place.
            life: Life::new(Setup::draw(&mut random, false)),
            random,
            trace: Trace::new(printed_steps),
            tally: Tally::default(),
            disk: Medium::default(),
            shared: Medium::default(),
            clears: Clears::new(),
            durability: Durability::new(),
            next_call: 0,
        }))
    }

    pub(crate) fn now(&self) -> Millis {
        self.life.start.elapsed().as_millis() as Millis + 1
    }

    pub(crate) fn log(&mut self, step: fmt::Arguments<'_>) {
        self.trace.push(self.now(), step);
    }

    pub(crate) fn medium(&mut self, device: Device) -> &mut Medium {
        if device == Device::Disk { &mut self.disk } else { &mut self.shared }
    }

    pub(crate) fn begin_life(&mut self, setup: Setup) {
        self.life = Life::new(setup);
        self.log(format_args!("open with {setup:?}"));
        self.disk.reopen();
        self.shared.reopen();
        self.clears.none_is_running();
        self.durability.reopen(&setup);
    }

    pub(crate) fn end_life(&mut self) {
        let ending = self.life.setup.ending;
        self.tally.note(match ending {
            Ending::Close => Count::Close,
            Ending::Kill => Count::Kill,
            Ending::PowerLoss => Count::PowerLoss,
        });
        if ending == Ending::PowerLoss {
            self.disk.lose_power(&mut self.random);
        }
        self.durability.survive(ending);
    }

    /// Lists a backend call, chooses its fault, and gives the gate at which it waits.
    pub(crate) fn begin_call(
        &mut self,
        device: Device,
        op: Op,
        items: &[Option<RecordId>],
    ) -> (CallId, oneshot::Receiver<()>) {
        let (id, now, setup) = (self.next_call, self.now(), self.life.setup);
        self.next_call += 1;
        let rates = self.life.fault_rates[device as usize];
        let fault = rates.fault(&mut self.random, &setup, op, items.len(), now);
        let records: Vec<_> = items.iter().flatten().copied().collect();
        self.log(format_args!("call {id} begins: {device:?} {op:?} {records:?}, fault {fault:?}"));
        let deadline = now + setup.timeout;
        let mut call =
            Call { id, device, op, records, deadline, fault, has_taken_effect: false, gate: None };
        oracle::check_call(self, &call);
        // The other faults count when they strike.
        match fault {
            Some(Fault::Stall { until: Millis::MAX, .. }) => self.tally.note(Count::Hang),
            Some(Fault::Stall { until, .. }) => self.tally.add(Count::Late, until >= deadline),
            _ => {}
        }
        let gate = call.park();
        self.life.calls.push(call);
        self.life.call_began.notify_waiters();
        (id, gate)
    }

    /// Gives a call's fault, and the gate at which it waits to answer.
    pub(crate) fn take_effect(&mut self, id: CallId) -> (Option<Fault>, oneshot::Receiver<()>) {
        self.log(format_args!("call {id} takes effect"));
        let call = self.life.calls.iter_mut().find(|call| call.id == id).unwrap();
        call.has_taken_effect = true;
        (call.fault, call.park())
    }

    pub(crate) fn answer(&mut self, id: CallId, items: &[Item]) {
        self.log(format_args!("call {id} answers"));
        let position = self.life.calls.iter().position(|call| call.id == id).unwrap();
        let call = self.life.calls.remove(position);
        match call.fault {
            Some(Fault::ErrorBefore) => self.tally.note(Count::ErrorBefore),
            Some(Fault::ErrorAfter) => self.tally.note(Count::ErrorAfter),
            Some(Fault::ItemError(_)) => self.tally.note(Count::ItemError),
            Some(Fault::Full(_)) => self.tally.note(Count::Full),
            _ => {}
        }
        self.life.last_answer = self.now();
        items.iter().for_each(|item| oracle::hear_answer(self, &call, item));
    }

    /// Damages or loses one record at rest.
    pub(crate) fn spoil_a_record(&mut self, device: Device) {
        let medium = if device == Device::Disk { &mut self.disk } else { &mut self.shared };
        let Some((&key, stored)) = self.random.choice(&medium.live) else { return };
        let Some(record) = CATALOG.find(&key).filter(|_| !stored.is_damaged) else { return };
        // Only a record's first loan is promised to be checked.
        let is_lost = medium.lent.contains(&key) || self.random.bool();
        medium.tamper(key, (!is_lost).then(|| stored.damaged(&mut self.random)));
        let fault = if is_lost { Count::LostRecord } else { Count::DamagedRecord };
        self.tally.note(fault);
        self.log(format_args!("{fault:?}: {device:?} [{record}]"));
        if device == Device::Disk {
            self.durability.excuse(record, self.now());
        }
    }

    /// Another host stores a prefix in the shared tier. Its clock may be far behind or ahead.
    pub(crate) fn upload_from_another_host(&mut self) {
        let prompt = self.random.choice(&CATALOG.prompts).unwrap();
        let chunks = self.random.usize(1..=PROMPT_CHUNKS);
        let stamp = one_of(&mut self.random, &[1, u64::MAX / 2]);
        for part in &prompt.parts {
            let records = &part.records[..chunks];
            self.log(format_args!("another host uploads {records:?}"));
            for (index, record) in records.iter().enumerate() {
                let bytes = payload(*record, 0);
                let origin = Origin { stamp, generation: 0 };
                let chunk = Chunk::new(&part.chain, index, origin, bytes.clone().into(), None);
                let header = Codec::default().encode(&chunk, BufferMut::zeroed).unwrap().header;
                let stored = Stored { header, payload: bytes.into(), is_damaged: false };
                self.shared.tamper(shared_key(chunk.meta.key, chunk.meta.owner), Some(stored));
                self.tally.note(Count::ForeignPut);
            }
        }
    }
}
