//! A worker with KV memory of its own, for a program that stands in for an engine.
#![allow(unsafe_code)]

use std::{ptr, slice, time::Duration};

use kvrack_backend::Result;
use tokio::runtime::Handle;

use super::{Finished, Plan, SharedMemory, Worker};
use crate::{Connector, Layout};

/// A [`Worker`] with one layer group in host memory. It runs each job to its end before the next,
/// so its caller can use the memory without `unsafe`.
pub struct BlockingWorker {
    /// It owns the memory.
    worker: Worker,
    address: usize,
    len: usize,
}

impl BlockingWorker {
    /// Allocates zeroed memory for `layout`, which must have one allocation.
    pub fn new(connector: Connector, runtime: Handle, rank: usize, layout: Layout) -> Result<Self> {
        let mut bytes = vec![0_u8; layout.allocation_bytes()];
        let (address, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        // SAFETY: the layout reaches only into `bytes`. Jobs run one at a time, and only while
        // `run` has borrowed `self`.
        let memory = unsafe { SharedMemory::with_layout(layout, vec![address], None, bytes) }?;
        Ok(Self { worker: Worker::new(connector, runtime, rank, vec![memory]), address, len })
    }

    /// The KV memory.
    pub fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the worker keeps the bytes alive, and no job runs outside of `run`.
        unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.address), self.len)
        }
    }

    /// Runs the loads and then the saves of a plan. Do not call it from a task of the runtime.
    pub fn run(&mut self, plan: Plan) -> Vec<Finished> {
        let loads = plan.loads.into_iter().map(|job| Plan { loads: vec![job], ..Plan::default() });
        let saves = plan.saves.into_iter().map(|job| Plan { saves: vec![job], ..Plan::default() });
        let run_alone = |plan| {
            self.worker.begin(plan);
            self.worker.computed();
            self.worker.poll(Duration::MAX)
        };
        loads.chain(saves).flat_map(run_alone).collect()
    }
}
