//! From costs to figures.

use std::fmt;

use serde::Serialize;

use super::rounds::Costs;
use crate::cli::table::Table;

#[derive(Clone, Copy)]
pub(super) enum Unit {
    /// The cost is the seconds that this many bytes took.
    Throughput(usize),
    /// The cost is the seconds that this many operations took.
    Microseconds(usize),
    Bytes,
    /// The cost is the figure itself, in this unit.
    #[cfg(all(feature = "s3", feature = "valkey"))]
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
            Unit::Bytes => ("bytes", medians),
            #[cfg(all(feature = "s3", feature = "valkey"))]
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
    use super::*;

    #[test]
    fn the_ratio_is_the_median_of_the_pairs_and_above_1_when_kvrack_costs_less() {
        let costs = Costs(vec![(1.0, 2.0), (4.0, 4.0), (2.0, 10.0)]);
        let row = Row::new("case", "work", Unit::Throughput(8 << 30), "other", &costs);
        assert_eq!((row.value, row.baseline_value), (4.0, 2.0));
        assert_eq!((row.ratio, row.ratio_spread), (2.0, [1.5, 3.5]));
    }
}
