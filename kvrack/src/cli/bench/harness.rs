//! What every case is measured and reported by.
//!
//! kvrack and its baseline run in paired, alternating rounds, so that a machine's drift hits both
//! sides alike. A [`Row`] has the medians of their costs.

use std::{array, fmt, time::Instant};

use kvrack_backend::Result;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use crate::cli::{outcome::damaged, table::Table};

/// What one piece of work cost in each round: kvrack, and then the baseline.
#[derive(Default)]
pub(super) struct Costs(pub(super) Vec<(f64, f64)>);

/// Runs both sides once to warm up, and then `rounds` times, taking turns to go first. A round
/// gives the costs of `N` pieces of work.
pub(super) async fn paired<const N: usize>(
    rounds: u16,
    mut ours: impl AsyncFnMut() -> Result<[f64; N]>,
    mut baseline: impl AsyncFnMut() -> Result<[f64; N]>,
) -> Result<[Costs; N]> {
    ours().await?;
    baseline().await?;
    let mut costs: [Costs; N] = array::from_fn(|_| Costs::default());
    for round in 0..rounds {
        let early = if round % 2 == 1 { Some(baseline().await?) } else { None };
        let ours = ours().await?;
        let baseline = match early {
            Some(baseline) => baseline,
            None => baseline().await?,
        };
        costs
            .iter_mut()
            .zip(ours.into_iter().zip(baseline))
            .for_each(|(all, pair)| all.0.push(pair));
    }
    Ok(costs)
}

/// The seconds that some work took.
pub(super) struct Spent {
    pub(super) wall: f64,
    /// Of all the process's threads, in the kernel too.
    pub(super) cpu: f64,
}

pub(super) async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(T, Spent)> {
    let cpu = || {
        let time = clock_gettime(ClockId::ProcessCPUTime);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let (cpu_before, start) = (cpu(), Instant::now());
    let result = work.await?;
    Ok((result, Spent { wall: start.elapsed().as_secs_f64(), cpu: cpu() - cpu_before }))
}

/// The seconds on the clock that some work took.
pub(super) async fn seconds<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    Ok(timed(work).await?.1.wall)
}

/// A figure for work that was not done in full would be worthless.
pub(super) fn ensure(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(damaged(format!("the benchmark expected {what}"))) }
}

#[derive(Clone, Copy)]
pub(super) enum Unit {
    /// The cost is the seconds that this many bytes took.
    Throughput(usize),
    /// The cost is the seconds that this many operations took.
    Microseconds(usize),
    /// The cost is the figure itself, in this unit.
    Plain(&'static str),
}

#[derive(Serialize)]
pub(super) struct Row {
    case: &'static str,
    work: String,
    value: f64,
    unit: &'static str,
    baseline: &'static str,
    baseline_value: f64,
    /// The median over the pairs of rounds. Above 1, kvrack is ahead.
    ratio: f64,
    /// The lower and the upper quartile.
    ratio_spread: [f64; 2],
}

impl Row {
    pub(super) fn new(
        case: &'static str,
        work: impl Into<String>,
        unit: Unit,
        baseline: &'static str,
        costs: &Costs,
    ) -> Self {
        let quartiles = |of: fn(&(f64, f64)) -> f64| quartiles(costs.0.iter().map(of).collect());
        let [low, ratio, high] = quartiles(|(ours, baseline)| baseline / ours);
        let medians = [quartiles(|pair| pair.0)[1], quartiles(|pair| pair.1)[1]];
        let (unit, [value, baseline_value]) = match unit {
            Unit::Throughput(bytes) => {
                ("GiB/s", medians.map(|time| bytes as f64 / time / f64::from(1 << 30)))
            }
            Unit::Microseconds(count) => ("µs", medians.map(|time| time * 1e6 / count as f64)),
            Unit::Plain(unit) => (unit, medians),
        };
        Self {
            case,
            work: work.into(),
            value,
            unit,
            baseline,
            baseline_value,
            ratio,
            ratio_spread: [low, high],
        }
    }

    /// A figure that is taken once, in `unit`, beside what it should stay under.
    pub(super) fn once(
        case: &'static str,
        work: String,
        unit: &'static str,
        value: f64,
        (baseline, limit): (&'static str, f64),
    ) -> Self {
        Self::new(case, work, Unit::Plain(unit), baseline, &Costs(vec![(value, limit)]))
    }
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let at = share * (values.len() - 1) as f64;
        let (below, above) = (values[at.floor() as usize], values[at.ceil() as usize]);
        below + (above - below) * at.fract()
    })
}

#[derive(Default, Serialize)]
pub(super) struct Report(pub(super) Vec<Row>);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table =
            Table::new(&["case", "work", "against"], &["kvrack", "baseline", "ratio", "quartiles"]);
        for row in &self.0 {
            let figure = |value: f64| {
                format!("{value:.0$} {1}", if value < 100.0 { 2 } else { 0 }, row.unit)
            };
            table.row([
                row.case.into(),
                row.work.clone(),
                row.baseline.into(),
                figure(row.value),
                figure(row.baseline_value),
                format!("{:.2}", row.ratio),
                format!("{:.2} to {:.2}", row.ratio_spread[0], row.ratio_spread[1]),
            ]);
        }
        table.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn sides_take_turns_and_the_warm_up_does_not_count() {
        let calls = Cell::new(0.0);
        let side = async || Ok([calls.replace(calls.get() + 1.0)]);
        let [costs] = paired(3, side, side).await.unwrap();
        assert_eq!(costs.0, [(2.0, 3.0), (5.0, 4.0), (6.0, 7.0)]);
    }

    #[test]
    fn the_ratio_is_the_median_of_the_pairs_and_above_1_when_kvrack_costs_less() {
        let costs = Costs(vec![(1.0, 2.0), (4.0, 4.0), (2.0, 10.0)]);
        let row = Row::new("case", "work", Unit::Throughput(8 << 30), "other", &costs);
        assert_eq!((row.value, row.baseline_value), (4.0, 2.0));
        assert_eq!((row.ratio, row.ratio_spread), (2.0, [1.5, 3.5]));
    }
}
