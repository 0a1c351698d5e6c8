//! A worker whose pages are on a CUDA device, with an engine that runs ahead of it.
#![allow(unsafe_code)]

use std::{ops::Range, sync::Arc, time::Duration};

use kvrack_connector::engine::{
    Finished, Geometry, LayerView, Ranks, Scheduler, SharedMemory, Worker,
};
use kvrack_stand_in_cuda::{DeviceMemory, Driver, Gate, Stream, driver};

use crate::rig::{Host, drain, full, matched, text};

const PAGE: usize = 48;
/// Each holds 8 tokens, which is a chunk.
const BLOCKS: usize = 4;
const STORED: u32 = 2;
const LOADED: u32 = 1;

struct Engine {
    worker: Worker,
    scheduler: Scheduler,
    memory: Arc<DeviceMemory>,
    stream: Stream,
}

impl Engine {
    /// On the last device, with one layer of zeroes.
    fn new(driver: &Driver, host: &Host) -> Self {
        let device = driver.devices() - 1;
        let memory = Arc::new(driver.upload(device, &[0; BLOCKS * PAGE]));
        let address = memory.range().start as usize;
        let layer = LayerView { address, shape: [BLOCKS, 1, 1, PAGE], strides: [PAGE; 3] };
        // SAFETY: the clone keeps the memory, and only queued work touches the blocks of a job.
        let shared =
            unsafe { SharedMemory::new(&[layer], Some(device), BLOCKS, 1, memory.clone()) };
        let (mut worker, stream) = (host.worker(0, vec![shared.unwrap()]), driver.stream(device));
        // SAFETY: the stream is of that device, and outlives the worker.
        unsafe { worker.follow(stream.handle()) };
        let scheduler =
            host.scheduler(Geometry::new(&full(&[8]), Ranks::new(1, 1), Some(8)).unwrap());
        Self { worker, scheduler, memory, stream }
    }

    /// Queues a write of a block behind a gate.
    fn write(&self, block: u32, byte: u8) -> Gate {
        let gate = self.stream.gate();
        self.stream.fill(&self.memory, page(block), byte);
        gate
    }

    /// A step whose forward pass writes 7s once the gate opens.
    fn save(&mut self) -> Gate {
        self.scheduler.arrive("a", Some(text(9))).unwrap();
        self.scheduler.save("a", 9, &[vec![STORED]]).unwrap();
        self.worker.begin(self.scheduler.take_plan());
        let gate = self.write(STORED, 7);
        self.worker.computed();
        gate
    }

    /// A load into a block that an earlier step fills with 9s once the gate opens.
    fn load(&mut self) -> Gate {
        let gate = self.write(LOADED, 9);
        self.scheduler.arrive("b", Some(text(9))).unwrap();
        assert_eq!(matched(&mut self.scheduler, "b", 0), 8);
        self.scheduler.allocated("b", 8, &[vec![LOADED]]).unwrap();
        self.worker.begin(self.scheduler.take_plan());
        gate
    }

    fn finish(&mut self) -> Finished {
        let [finished] = drain(&mut self.worker).try_into().unwrap();
        finished
    }

    fn loaded(&self) -> Vec<u8> {
        self.stream.synchronize();
        self.memory.read()[page(LOADED)].into()
    }
}

fn page(block: u32) -> Range<usize> {
    block as usize * PAGE..(block as usize + 1) * PAGE
}

#[test]
fn jobs_follow_what_the_engine_had_queued_and_nothing_later() {
    let (driver, host) = (driver(), Host::new());
    let mut engine = Engine::new(&driver, &host);
    for start in [Engine::save, Engine::load] {
        let this_step = start(&mut engine);
        let _next_step = engine.stream.gate();
        assert!(engine.worker.poll(Duration::from_millis(50)).is_empty());
        drop(this_step);
        assert!(engine.finish().report.complete);
    }
    assert_eq!(engine.loaded(), [7; PAGE]);
}

#[test]
fn without_the_wait_for_its_event_either_job_gives_wrong_bytes() {
    let driver = driver();
    let Some(controls) = driver.stand_in() else { return };
    for (unordered, wrong) in [(0, 0), (1, 9)] {
        let host = Host::new();
        let mut engine = Engine::new(&driver, &host);
        for (job, start) in [Engine::save, Engine::load].into_iter().enumerate() {
            controls.ignore_event_waits(job == unordered);
            let _closed = Some(start(&mut engine)).filter(|_| job == unordered);
            assert!(engine.finish().report.complete);
        }
        assert_eq!(engine.loaded(), [wrong; PAGE]);
    }
}

#[test]
fn a_job_whose_event_cannot_be_recorded_is_reported_with_the_error() {
    let (driver, host) = (driver(), Host::new());
    let Some(controls) = driver.stand_in() else { return };
    let mut engine = Engine::new(&driver, &host);
    controls.fail("cuEventRecord", 1, 999);
    drop(engine.save());
    let Finished { report, error, .. } = engine.finish();
    assert!(!report.complete && error.unwrap().to_string().contains("cuEventRecord"));
    engine.stream.synchronize();
}

#[test]
fn a_worker_settles_behind_a_stalled_stream_and_its_load_never_writes() {
    let (driver, host) = (driver(), Host::new());
    let mut engine = Engine::new(&driver, &host);
    drop(engine.save());
    assert!(engine.finish().report.complete);
    let stalled = engine.load();
    engine.worker.settle(Duration::from_millis(50)).unwrap();
    assert!(!engine.finish().report.complete);
    drop(stalled);
    assert_eq!(engine.loaded(), [9; PAGE]);
}

#[test]
fn a_job_whose_copy_hangs_is_not_reported_until_that_ends_and_the_worker_does_not_settle() {
    let (driver, host) = (driver(), Host::new());
    let Some(controls) = driver.stand_in() else { return };
    let mut engine = Engine::new(&driver, &host);
    host.runtime.block_on(engine.worker.pin_pool()).unwrap();
    engine.scheduler.arrive("a", Some(text(9))).unwrap();
    engine.scheduler.save("a", 9, &[vec![STORED]]).unwrap();
    let pause = controls.pause();
    engine.worker.begin(engine.scheduler.take_plan());
    engine.worker.computed();
    while controls.calls("cuLaunchKernel") == 0 {
        assert!(engine.worker.poll(Duration::from_millis(1)).is_empty());
    }
    let error = engine.worker.settle(Duration::ZERO).unwrap_err().to_string();
    assert!(error.contains("the KV cache is still in use"), "{error}");
    assert!(engine.worker.poll(Duration::from_millis(500)).is_empty());
    drop(pause);
    assert!(!engine.finish().report.complete);
}
