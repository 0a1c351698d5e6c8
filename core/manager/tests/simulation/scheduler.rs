//! Takes one manager from its start to its end, one seeded step at a time.

use std::{path::Path, time::Duration};

use kvrack_cpu::CpuFactory;
use kvrack_manager::Manager;
use tokio::{
    task::{JoinHandle, yield_now},
    time::{sleep, timeout},
};

use crate::{
    backend::Simulated,
    calls::Device,
    clients::{Client, ClientId, Job, Reach},
    faults::FaultRates,
    oracle, runtime,
    setup::{Ending, Setup, one_of},
    tally::Count,
    world::{Handle, Millis},
};

/// Longer than the longest pause between probes and the longest `ttl` together.
const HEALING_TIME: Millis = 65_000;
/// A clear begins this many steps before the end, so that some restarts find its records left over.
const LAST_CLEAR: usize = 60;
/// A manager that makes this many calls with no client and no fault will never stop.
const MAX_STEPS_TO_REST: usize = 100_000;

#[derive(Clone, Copy)]
enum Step {
    AdvanceCall,
    AdvanceClient,
    StartClient,
    DropClient,
    PassTime,
    SpoilRecord,
    ForeignUpload,
    ChangeFaultRates,
    Rest,
}

pub(crate) struct Scheduler {
    world: Handle,
    setup: Setup,
    /// Those that the scheduler may drop.
    clients: Vec<(ClientId, JoinHandle<()>)>,
    next_client: ClientId,
    latest_prompt: usize,
    /// Whether some tier was not ready after the last step.
    has_outage: bool,
}

impl Scheduler {
    pub(crate) async fn live(world: &Handle, setup: Setup, state_dir: &Path) {
        world.lock().begin_life(setup);
        let mut this = Self {
            world: world.clone(),
            setup,
            clients: Vec::new(),
            next_client: 0,
            latest_prompt: 0,
            has_outage: false,
        };
        this.change_fault_rates();
        let builder = Manager::builder(setup.config(state_dir))
            .backend(CpuFactory)
            .backend(Simulated::new(world, Device::Disk))
            .backend(Simulated::new(world, Device::Shared));
        let opening = tokio::spawn(this.client(false).open(builder));
        let mut will_read_back = world.lock().random.bool();
        // A short life may be killed during its recovery.
        for steps_left in (0..setup.steps).rev() {
            this.step().await;
            if steps_left == LAST_CLEAR && setup.has_clears && this.manager().is_some() {
                let client = this.start(Job::Clear { owner: 0, reach: Reach::Tenant }, true);
                this.clients.push(client);
            }
            if will_read_back && this.manager().is_some() {
                will_read_back = false;
                let client = this.start(Job::ReadBack, false);
                this.clients.push(client);
            }
        }
        if setup.ending == Ending::Close {
            this.step_until_done(&opening).await;
            world.lock().life.is_closing = true;
            let (_, closing) = this.start(Job::Close, false);
            this.step_until_done(&closing).await;
        }
        world.lock().log(format_args!("{:?}", setup.ending));
        // The last handle must drop while its runtime exists. No task runs after this.
        let manager = world.lock().life.manager.take();
        drop(manager);
    }

    async fn step_until_done(&mut self, task: &JoinHandle<()>) {
        while !task.is_finished() {
            self.step().await;
        }
    }

    async fn step(&mut self) {
        match self.choose() {
            Step::AdvanceCall => self.advance_call(),
            Step::AdvanceClient => self.advance_client(),
            Step::StartClient => self.start_client(),
            Step::DropClient => {
                let position = self.world.lock().random.usize(..self.clients.len());
                self.drop_client(position);
            }
            Step::PassTime => {
                let time = self.choose_time();
                self.pass(time).await;
            }
            Step::SpoilRecord => {
                let mut world = self.world.lock();
                let is_shared = self.setup.shared.is_some() && world.random.bool();
                world.spoil_a_record(if is_shared { Device::Shared } else { Device::Disk });
            }
            Step::ForeignUpload => self.world.lock().upload_from_another_host(),
            Step::ChangeFaultRates => self.change_fault_rates(),
            Step::Rest => self.rest().await,
        }
        // The next step may come before the manager's own tasks have caught up with this one.
        let pace = self.world.lock().random.u8(..10);
        match pace {
            0 => {}
            1..4 => yield_now().await,
            _ => settle().await,
        }
        self.check();
    }

    fn choose(&mut self) -> Step {
        self.clients.retain(|(_, task)| !task.is_finished());
        let world = &mut *self.world.lock();
        let (now, life, setup) = (world.now(), &world.life, &self.setup);
        let is_open = life.manager.is_some();
        let has_call = life.calls.iter().any(|call| call.can_advance(now));
        let only_time_helps = !has_call && (self.has_outage || !life.calls.is_empty());
        let weights = [
            (Step::AdvanceCall, has_call, 10 * setup.backend_speed),
            (Step::AdvanceClient, !life.turns.is_empty(), 500),
            (Step::StartClient, is_open && self.clients.len() < setup.max_clients, 200),
            (Step::DropClient, !self.clients.is_empty(), 6),
            (Step::PassTime, true, if only_time_helps { 120 } else { 12 }),
            (Step::SpoilRecord, is_open, 10),
            (Step::ForeignUpload, is_open && setup.shared.is_some(), 4),
            (Step::ChangeFaultRates, true, if self.has_outage { 12 } else { 4 }),
            (Step::Rest, is_open && !life.is_closing, 1),
        ];
        let possible = weights.iter().filter(|(_, is_possible, _)| *is_possible);
        let mut ticket = world.random.u32(..possible.clone().map(|it| it.2).sum::<u32>());
        for (step, _, weight) in possible {
            match ticket.checked_sub(*weight) {
                Some(rest) => ticket = rest,
                None => return *step,
            }
        }
        unreachable!("the ticket is below the sum of the weights")
    }

    fn check(&mut self) {
        assert!(!runtime::has_panicked(), "a task has panicked");
        let status = self.manager().map(|manager| oracle::status_of(&manager));
        let world = &mut *self.world.lock();
        world.tally.note(Count::Step);
        status.inspect(|status| oracle::check_status(world, status));
        self.has_outage = world.life.leases.has_outage_since(world.now());
    }

    /// Lets one parked call take effect, or answer.
    fn advance_call(&self) {
        let world = &mut *self.world.lock();
        let now = world.now();
        let ready: Vec<_> = world.life.calls.iter_mut().filter(|it| it.can_advance(now)).collect();
        let call = world.random.choice(ready).unwrap();
        call.gate.take().unwrap().send(()).expect("the manager has dropped a backend's call");
    }

    fn advance_client(&self) {
        let world = &mut *self.world.lock();
        let position = world.random.usize(..world.life.turns.len());
        let _ = world.life.turns.swap_remove(position).1.send(());
    }

    fn start_client(&mut self) {
        let job = Job::draw(&mut self.world.lock().random, &self.setup, &mut self.latest_prompt);
        let client = self.start(job, true);
        self.clients.push(client);
    }

    fn start(&mut self, job: Job, takes_turns: bool) -> (ClientId, JoinHandle<()>) {
        let client = self.client(takes_turns);
        self.world.lock().log(format_args!("client {} starts: {job:?}", client.id));
        (client.id, tokio::spawn(client.run(self.manager().unwrap(), job)))
    }

    fn client(&mut self, takes_turns: bool) -> Client {
        self.next_client += 1;
        Client { id: self.next_client, world: self.world.clone(), setup: self.setup, takes_turns }
    }

    /// Drops its future wherever that is waiting, with its leases and buffers.
    fn drop_client(&mut self, position: usize) {
        let (id, task) = self.clients.swap_remove(position);
        task.abort();
        let world = &mut *self.world.lock();
        world.log(format_args!("client {id} is dropped"));
        world.life.turns.retain(|(client, _)| *client != id);
        world.tally.note(Count::Cancel);
        oracle::end_flush(world, id, false);
    }

    fn change_fault_rates(&self) {
        let world = &mut *self.world.lock();
        let rates = [(); 2].map(|()| FaultRates::draw(&mut world.random));
        world.life.fault_rates = rates;
        world.log(format_args!("the fault rates of the disk and the shared tier are {rates:?}"));
    }

    /// A call that has no fault seldom misses its deadline.
    fn choose_time(&self) -> Millis {
        let world = &mut *self.world.lock();
        let (now, timeout) = (world.now(), self.setup.timeout);
        match world.life.calls.iter().any(|call| call.can_advance(now)) {
            true => one_of(&mut world.random, &[2, 10, 40]),
            false => one_of(&mut world.random, &[100, 1_000, timeout, timeout, 8_000, 35_000]),
        }
    }

    /// Lets time pass, but only until a backend is called.
    async fn pass(&self, time: Millis) {
        let call_began = self.world.lock().life.call_began.clone();
        let _ = timeout(Duration::from_millis(time), call_began.notified()).await;
    }

    /// Drops the clients, ends the faults, waits for the tiers to heal, and checks for leaks.
    async fn rest(&mut self) {
        while !self.clients.is_empty() {
            self.drop_client(0);
        }
        {
            let world = &mut *self.world.lock();
            world.log(format_args!("the faults end"));
            world.life.fault_rates = Default::default();
            world.life.calls.iter_mut().for_each(|call| call.fault = None);
            world.tally.add(Count::Healed, self.has_outage);
        }
        let manager = self.manager().unwrap();
        self.idle_for(0).await;
        // Later a leaked lease would have expired.
        assert_eq!(oracle::status_of(&manager).leases, 0, "a lease has leaked");
        self.idle_for(HEALING_TIME).await;
        self.world.lock().clears.none_is_running();
        // Only a read tells the manager that a record is gone.
        if !self.world.lock().disk.lost.is_empty() {
            let (_, verifying) = self.start(Job::Verify, false);
            self.idle_until_done(&verifying).await;
            self.world.lock().disk.lost.clear();
        }
        let (client, flusher) = (self.client(false), manager.clone());
        let flushing = tokio::spawn(async move {
            // The first may report an earlier loss.
            let flush = || client.flush("flush", flusher.flush());
            assert!(flush().await || flush().await, "a flush fails though all tiers have healed");
        });
        self.idle_until_done(&flushing).await;
        self.idle_for(0).await;
        let status = oracle::status_of(&manager);
        oracle::check_at_rest(&mut self.world.lock(), &status);
        self.change_fault_rates();
    }

    async fn idle_until_done(&mut self, task: &JoinHandle<()>) {
        while !task.is_finished() {
            self.idle_for(10).await;
        }
    }

    /// Serves every call promptly, until this much time has passed and none is left.
    async fn idle_for(&mut self, time: Millis) {
        let end = self.world.lock().now() + time;
        for _ in 0..MAX_STEPS_TO_REST {
            settle().await;
            self.check();
            let (now, calls) = {
                let world = self.world.lock();
                (world.now(), world.life.calls.len())
            };
            match calls {
                0 if now >= end => return,
                0 => self.pass(end - now).await,
                _ => (0..calls).for_each(|_| self.advance_call()),
            }
        }
        panic!("the manager never comes to rest");
    }

    fn manager(&self) -> Option<Manager> {
        self.world.lock().life.manager.clone()
    }
}

/// Runs every task until it waits. A paused clock moves only then.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}
