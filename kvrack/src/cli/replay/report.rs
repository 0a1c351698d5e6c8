//! What a replay found.

use std::fmt;

use kvrack_backend::show_size;
use kvrack_manager::TierStatus;
use serde::Serialize;

use crate::cli::{
    output::{capacity, count, percent, plain},
    table::Table,
};

/// What the replay counted for itself, without asking the manager.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Tally {
    pub(super) requests: u64,
    pub(super) chunks: u64,
    pub(super) hit_chunks: u64,
    pub(super) engine_hit_chunks: u64,
    pub(super) generated_chunks: u64,
    pub(super) wrong_chunks: u64,
}

impl Tally {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            chunks: self.chunks + other.chunks,
            hit_chunks: self.hit_chunks + other.hit_chunks,
            engine_hit_chunks: self.engine_hit_chunks + other.engine_hit_chunks,
            generated_chunks: self.generated_chunks + other.generated_chunks,
            wrong_chunks: self.wrong_chunks + other.wrong_chunks,
        }
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) tally: Tally,
    pub(super) complete: bool,
    pub(super) hit_ratio: f64,
    /// With those of a server's other clients, as the tiers' hits are.
    #[serde(skip)]
    pub(super) looked_up_chunks: u64,
    pub(super) stored_chunks: u64,
    pub(super) dropped_chunks: u64,
    pub(super) chunk_bytes: u64,
    pub(super) ranks: u64,
    pub(super) seconds: f64,
    pub(super) tiers: Vec<TierStatus>,
}

impl Report {
    fn summary(&self) -> Table {
        let Self { tally, chunk_bytes, seconds, .. } = *self;
        let moved =
            (tally.hit_chunks + self.stored_chunks / self.ranks).saturating_mul(chunk_bytes);
        let rate = show_size((moved as f64 / seconds) as u64);
        let share = |chunks| format!("{} ({})", count(chunks), percent(chunks, tally.chunks));

        let mut table = Table::new(&["requests", &count(tally.requests)], &[]);
        table.row(["chunks", &format!("{} of {}", count(tally.chunks), show_size(chunk_bytes))]);
        table.row(["hits", &share(tally.hit_chunks)]);
        if tally.engine_hit_chunks > 0 {
            table.row(["engine hits", &share(tally.engine_hit_chunks)]);
        }
        if tally.generated_chunks > 0 {
            table.row(["generated", &count(tally.generated_chunks)]);
        }
        table.row(["stored", &count(self.stored_chunks)]);
        if self.dropped_chunks > 0 {
            table.row(["dropped", &count(self.dropped_chunks)]);
        }
        table.row(["wrong", &count(tally.wrong_chunks)]);
        table.row(["time", &format!("{seconds:.2} s, {rate}/s loaded and stored")]);
        table
    }

    fn by_tier(&self) -> Table {
        let figures = ["hits", "share", "read", "written", "evicted", "used", "capacity"];
        let mut table = Table::new(&["tier", "type"], &figures);
        for tier in &self.tiers {
            table.row([
                tier.name.clone(),
                tier.backend.clone(),
                count(tier.hit_chunks),
                percent(tier.hit_chunks, self.looked_up_chunks * self.ranks),
                show_size(tier.hit_bytes),
                show_size(tier.written_bytes),
                count(tier.evicted_chunks),
                show_size(tier.used_bytes),
                capacity(tier.capacity_bytes, tier.shared, tier.read_only),
            ]);
        }
        table
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.summary(), self.by_tier())?;
        for tier in &self.tiers {
            let counted = [
                ("failed reads", tier.failed_reads),
                ("failed writes", tier.failed_writes),
                ("dropped writes", tier.dropped_writes),
                ("writes that the budget declined", tier.declined_writes),
                ("damaged chunks", tier.damaged_chunks),
            ];
            let troubles = counted.iter().filter(|(_, number)| *number > 0);
            let troubles = troubles.map(|(what, number)| format!("{what}: {}", count(*number)));
            let last_error = tier.last_error.iter().map(|error| format!("last error: {error}"));
            for note in troubles.chain(last_error) {
                writeln!(f, "{}: {}", plain(&tier.name), plain(note))?;
            }
        }
        Ok(())
    }
}
