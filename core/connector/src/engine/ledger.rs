//! The jobs that some rank has yet to report, and what is held for them.

use std::{collections::BTreeMap, mem, ops::Range};

use kvrack_backend::Result;
use kvrack_manager::service;

use super::{
    Supply,
    lookup::Hit,
    plan::{Job, Plan, Report, Run},
    prompt::Sequence,
};

/// Changes to the reference counts of the engine's blocks. Apply `hold` first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pins {
    /// Blocks to keep from reuse.
    pub hold: Vec<u32>,
    /// Blocks to let go of, the end of a prompt before its start.
    pub release: Vec<u32>,
}

pub(super) enum Work {
    Load {
        /// Keeps the chunks until every rank has claimed and loaded its part.
        _hit: Option<Hit>,
        /// Those that are valid on every rank that has reported so far.
        tokens: usize,
        supplies: Vec<Supply>,
        /// The tokens in a block, if the start of the load is of use without the rest.
        partial_span: Option<usize>,
    },
    Save {
        /// Where to start again if it fails. A state is offered only once.
        retry_from: Option<usize>,
        blocks: Vec<u32>,
    },
}

pub(super) struct Entry {
    pub(super) request: String,
    pub(super) work: Work,
    pub(super) complete: bool,
    reports: usize,
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: BTreeMap<u64, Entry>,
    last_job: u64,
    plan: Plan,
    pins: Pins,
    /// Whether the blocks of saves are held.
    holding: bool,
}

impl Ledger {
    /// Adds a job to the next plan. `chunks` are the keys of `sequence` that the workers get.
    pub(super) fn add(
        &mut self,
        request: &str,
        sequence: &Sequence,
        chunks: Range<usize>,
        runs: Vec<Run>,
        mut work: Work,
    ) -> Result<()> {
        let first_chunk = chunks.start;
        let chains = sequence.chains(chunks)?.iter().map(service::encode).collect();
        self.last_job += 1;
        let (id, request) = (self.last_job, request.to_owned());
        let may_be_partial = matches!(work, Work::Load { partial_span: Some(_), .. });
        let job = Job { id, request: request.clone(), chains, first_chunk, runs, may_be_partial };
        match &mut work {
            Work::Load { .. } => self.plan.loads.push(job),
            Work::Save { blocks, .. } => {
                *blocks = job.blocks();
                self.plan.saves.push(job);
                self.pins.hold.extend(blocks.iter().filter(|_| self.holding));
            }
        }
        self.entries.insert(id, Entry { request, work, complete: true, reports: 0 });
        Ok(())
    }

    /// Adds a save of `chunks`, unless `runs` is empty. Its chain starts with their parent.
    pub(super) fn add_save(
        &mut self,
        request: &str,
        sequence: &Sequence,
        chunks: Range<usize>,
        runs: Vec<Run>,
        retry_from: Option<usize>,
    ) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let with_parent = chunks.start.saturating_sub(1)..chunks.end;
        let work = Work::Save { retry_from, blocks: Vec::new() };
        self.add(request, sequence, with_parent, runs, work)
    }

    pub(super) fn cancel_loads(&mut self, request: &str) {
        for (id, entry) in &self.entries {
            if entry.request == request && matches!(entry.work, Work::Load { .. }) {
                self.plan.cancelled.push(*id);
            }
        }
    }

    /// Gives the job back once all of `ranks` have reported it.
    pub(super) fn record(&mut self, report: Report, ranks: usize) -> Option<Entry> {
        let entry = self.entries.get_mut(&report.job)?;
        entry.reports += 1;
        entry.complete &= report.complete;
        if let (Work::Load { tokens, partial_span, .. }, false) = (&mut entry.work, report.complete)
        {
            *tokens = report.valid_blocks.saturating_mul(partial_span.unwrap_or(0)).min(*tokens);
        }
        if entry.reports < ranks {
            return None;
        }
        if let Work::Save { blocks, .. } = &entry.work {
            self.pins.release.extend(blocks.iter().filter(|_| self.holding));
        }
        self.entries.remove(&report.job)
    }

    /// An engine without requests allocates nothing, and may never step again to hear reports. So
    /// saves hold no blocks then, and take them again before the next request can be given any.
    pub(super) fn set_holding(&mut self, holding: bool) {
        if mem::replace(&mut self.holding, holding) != holding {
            let change = if holding { &mut self.pins.hold } else { &mut self.pins.release };
            for entry in self.entries.values() {
                if let Work::Save { blocks, .. } = &entry.work {
                    change.extend(blocks);
                }
            }
        }
    }

    pub(super) fn drop_unsent_saves(&mut self) {
        for job in mem::take(&mut self.plan.saves) {
            self.entries.remove(&job.id);
            self.pins.release.extend(job.blocks().iter().filter(|_| self.holding));
        }
    }

    /// Lets go of the blocks of all saves, whose reports are yet to come.
    pub(super) fn release_saves(&mut self) {
        self.drop_unsent_saves();
        for entry in self.entries.values_mut() {
            if let Work::Save { blocks, .. } = &mut entry.work {
                self.pins.release.extend(mem::take(blocks).iter().filter(|_| self.holding));
            }
        }
    }

    pub(super) fn holds_blocks(&self) -> bool {
        let holds =
            |entry: &Entry| matches!(&entry.work, Work::Save { blocks, .. } if !blocks.is_empty());
        self.holding && self.entries.values().any(holds)
    }

    pub(super) fn take_plan(&mut self) -> Plan {
        mem::take(&mut self.plan)
    }

    pub(super) fn take_pins(&mut self) -> Pins {
        self.pins.release.reverse();
        mem::take(&mut self.pins)
    }
}
