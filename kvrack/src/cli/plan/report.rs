//! What a plan found.

use std::fmt;

use kvrack_backend::show_size;
use serde::Serialize;

use super::{cells::Cell, model::Sizes, optimal::OPTIMAL};
use crate::cli::{output::count, table::Table};

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) requests: u64,
    pub(super) chunks: u64,
    pub(super) distinct_chunks: u64,
    pub(super) unbounded_hit_ratio: f64,
    pub(super) chunk_bytes: Option<u64>,
    /// What a tier really holds of a chunk, and besides it.
    pub(super) kept: Option<Sizes>,
    /// By policy, and then by capacity.
    pub(super) results: Vec<Cell>,
}

impl Report {
    /// Each policy's cells, by capacity. All have the same capacities, and at least one.
    pub(super) fn curves(&self) -> Vec<&[Cell]> {
        self.results.chunk_by(|one, other| one.policy == other.policy).collect()
    }

    /// How far each curve is on the way from `lru` to `optimal`, if there is such a way.
    fn gaps_closed(&self) -> Option<Vec<f64>> {
        let hits = |curve: &[Cell]| curve.iter().map(|cell| cell.hit_chunks as f64).sum::<f64>();
        let curves = self.curves();
        let of = |name| curves.iter().find(|curve| curve[0].policy == name).map(|it| hits(it));
        let (lru, optimal) = (of("lru")?, of(OPTIMAL)?);
        let closed = curves.iter().map(|curve| (hits(curve) - lru) / (optimal - lru));
        (optimal > lru && curves.len() > 2).then(|| closed.collect())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = |ratio: f64| format!("{:.2}%", ratio * 100.0);
        let mut summary = Table::new(&["requests", &count(self.requests)], &[]);
        let size = self.chunk_bytes.map(|it| format!(" of {}", show_size(it))).unwrap_or_default();
        let distinct = count(self.distinct_chunks);
        summary.row(["chunks", &format!("{}{size}, {distinct} distinct", count(self.chunks))]);
        if let Some(kept) =
            self.kept.filter(|it| it.full_attention_bytes < it.chunk_bytes || it.state_bytes > 0)
        {
            let always = show_size(kept.full_attention_bytes);
            summary.row(["kept", &format!("{always} of each chunk")]);
            for (what, bytes) in [("windows", kept.window_bytes), ("states", kept.state_bytes)] {
                if bytes > 0 {
                    let size = show_size(bytes);
                    summary.row(["", &format!("{size} of {what} wherever a prompt ends or forks")]);
                }
            }
        }
        summary.row(["unbounded", &format!("{} hits", percent(self.unbounded_hit_ratio))]);

        let curves = self.curves();
        let sizes = if self.chunk_bytes.is_some() { &["chunks", "size"][..] } else { &["chunks"] };
        let policies = curves.iter().map(|curve| curve[0].policy.as_str());
        let mut table = Table::new(&[], &sizes.iter().copied().chain(policies).collect::<Vec<_>>());
        for (row, cell) in curves[0].iter().enumerate() {
            let capacity = [Some(count(cell.capacity_chunks)), cell.capacity_bytes.map(show_size)];
            let ratios = curves.iter().map(|curve| percent(curve[row].hit_ratio));
            table.row(capacity.into_iter().flatten().chain(ratios));
        }
        if let Some(gaps) = self.gaps_closed() {
            let name = ["gap closed", ""].map(str::to_owned).into_iter().take(sizes.len());
            table.row(name.chain(gaps.iter().map(|gap| format!("{:.1}%", gap * 100.0))));
        }
        write!(f, "{summary}\n{table}")
    }
}
