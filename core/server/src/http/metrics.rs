//! A report in Prometheus's text format.
//!
//! Labels come from the config and from fixed lists, but for the [bounded](super::labels) names
//! of models and tenants.

use std::fmt;

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_manager::{AuditStatus, Latency, TierState, TierStatus, Usage};
pub(super) use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::Report;

/// As many as a plugin can give.
const MAX_BACKEND_FIGURES: usize = 256;
const STATES: [(TierState, &str); 3] = [
    (TierState::Ready, "ready"),
    (TierState::Recovering, "recovering"),
    (TierState::Bypassed, "bypassed"),
];

pub(super) fn encode(report: Report) -> Result<String> {
    let (mut registry, mut text) = (Registry::with_prefix("kvrack"), String::new());
    registry.register_collector(Box::new(Scrape(report)));
    prometheus_text::encode(&mut text, &registry)
        .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    Ok(text)
}

#[derive(Debug)]
struct Scrape(Report);

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut out = Writer { encoder, tiers: &self.0.status.tiers };
        of_server(&mut out, &self.0)?;
        of_usage(&mut out, "model", &self.0.status.by_model)?;
        of_usage(&mut out, "tenant", &self.0.status.by_tenant)?;
        of_tiers(&mut out)
    }
}

#[rustfmt::skip] // One metric a line.
fn of_server(out: &mut Writer, Report { server, status, clients, .. }: &Report) -> fmt::Result {
    let (pool, granted) = (&status.pool, clients.iter().map(|client| client.granted_bytes).sum());
    let connected = clients.iter().filter(|client| client.connected).count() as u64;
    out.family("build_info", "The server's version.", [(vec![("version", &*server.version)], gauge(1))])?;
    out.one("uptime_seconds", "The time since the tiers were opened.", ConstGauge::new(status.uptime_seconds))?;
    out.one("loaded_tokens", "Tokens whose KV the cache has supplied.", counter(status.loaded_tokens))?;
    out.one("looked_up_tokens", "Tokens that lookups asked for, in whole chunks.", counter(status.looked_up_tokens))?;
    out.one("hit_tokens", "Tokens that lookups found, whether or not the engine lacked them.", counter(status.hit_tokens))?;
    out.one("looked_up_chunks", "Chunks that lookups asked for.", counter(status.looked_up_chunks))?;
    out.one("hit_chunks", "Chunks that lookups found.", counter(status.hit_chunks))?;
    out.one("stored_chunks", "Chunks that stores committed.", counter(status.stored_chunks))?;
    out.one("dropped_chunks", "Chunks that stores gave up.", counter(status.dropped_chunks))?;
    out.one("lost_events", "Events that listeners were too slow for.", counter(status.lost_events))?;
    out.one("clients", "Open connections to the socket.", gauge(connected))?;
    out.one("leases", "Leases that hold now.", gauge(status.leases))?;
    out.one("pins", "Prompts that are pinned.", gauge(status.pins.len() as u64))?;
    out.one("lock_hold_seconds", "How long the index's lock is held at a time.", Histogram(&status.lock_holds))?;
    out.one("pool_capacity_bytes", "What the pool may grow to.", gauge(pool.capacity_bytes))?;
    out.one("pool_mapped_bytes", "What the pool takes from the system.", gauge(pool.mapped_bytes))?;
    out.one("pool_used_bytes", "What is cached in the pool or in flight.", gauge(pool.used_bytes))?;
    out.one("pool_granted_bytes", "What clients may read or fill now.", gauge(granted))
}

/// The row of the others has no counters, since who is among them changes.
fn of_usage(out: &mut Writer, label: &str, rows: &[Usage]) -> fmt::Result {
    let bytes = rows.iter().map(|row| (vec![(label, &*row.name)], gauge(row.bytes)));
    out.family(&format!("{label}_bytes"), "What it takes in this host's own tiers.", bytes)?;
    let mut count = |name, help, tokens: fn(&Usage) -> u64| {
        let named = rows.iter().filter(|row| row.name != Usage::OTHERS);
        let series = named.map(|row| (vec![(label, &*row.name)], counter(tokens(row))));
        out.family(&format!("{label}_{name}"), help, series)
    };
    count("looked_up_tokens", "Tokens that its lookups asked for.", |row| row.looked_up_tokens)?;
    count("hit_tokens", "Tokens that its lookups found.", |row| row.hit_tokens)?;
    count("loaded_tokens", "Tokens of prefill that the cache has saved it.", |row| {
        row.loaded_tokens
    })
}

#[rustfmt::skip]
fn of_tiers(out: &mut Writer) -> fmt::Result {
    let audit = |count: fn(&AuditStatus) -> u64| move |tier: &TierStatus| tier.audit.as_ref().map(count).map(counter);
    out.by("tier_info", "type", "The type of the tier's backend.", |tier| [(&*tier.backend, gauge(1))])?;
    out.by("tier_state", "state", "1 for the state that the tier is in.", |tier| {
        STATES.map(|(state, name)| (name, gauge(u64::from(tier.state == state))))
    })?;
    out.each("tier_readable", "1 if the tier serves chunks.", |tier| [gauge(tier.readable.into())])?;
    out.each("tier_capacity_bytes", "The most that the tier may take.", |tier| tier.capacity_bytes.map(gauge))?;
    out.each("tier_used_bytes", "What the tier takes.", |tier| [gauge(tier.used_bytes)])?;
    out.each("tier_chunks", "Chunks that the tier holds.", |tier| [gauge(tier.chunks)])?;
    out.each("tier_pinned_bytes", "What pins hold of the tier.", |tier| [gauge(tier.pinned_bytes)])?;
    out.each("tier_pin_limit_bytes", "The most that pins may hold of the tier.", |tier| [gauge(tier.pin_limit_bytes)])?;
    out.each("tier_hit_chunks", "Chunks that loads got from the tier.", |tier| [counter(tier.hit_chunks)])?;
    out.each("tier_hit_bytes", "Bytes that loads got from the tier.", |tier| [counter(tier.hit_bytes)])?;
    out.each("tier_written_chunks", "Chunks that the backend has taken.", |tier| [counter(tier.written_chunks)])?;
    out.each("tier_written_bytes", "Bytes that the backend has taken.", |tier| [counter(tier.written_bytes)])?;
    out.by("tier_removed_chunks", "reason", "Chunks that the tier has let go of.", |tier| {
        tier.removed.iter().map(|(reason, count)| (&**reason, counter(*count)))
    })?;
    out.each("tier_dropped_writes", "Stored chunks that the tier never got.", |tier| [counter(tier.dropped_writes)])?;
    out.each("tier_declined_writes", "Stored chunks that the tier's write budget declined.", |tier| [counter(tier.declined_writes)])?;
    out.each("tier_write_budget_bytes", "What the tier may write in a day.", |tier| tier.write_budget.as_ref().map(|it| gauge(it.bytes_a_day)))?;
    out.each("tier_write_credit_bytes", "What the tier's write budget allows at once now.", |tier| tier.write_budget.as_ref().map(|it| gauge(it.credit_bytes)))?;
    out.each("tier_failed_writes", "Chunks whose write failed or was late.", |tier| [counter(tier.failed_writes)])?;
    out.each("tier_failed_reads", "Chunks whose read failed or was late.", |tier| [counter(tier.failed_reads)])?;
    out.each("tier_damaged_chunks", "Records that failed their checksum.", |tier| [counter(tier.damaged_chunks)])?;
    out.each("tier_queued_chunks", "Chunks that are yet to be written.", |tier| [gauge(tier.queued_chunks)])?;
    out.each("tier_queued_bytes", "Bytes that are yet to be written.", |tier| [gauge(tier.queued_bytes)])?;
    out.each("tier_read_seconds", "How long a call that reads takes.", |tier| [Histogram(&tier.read_latency)])?;
    out.each("tier_write_seconds", "How long a call that writes takes.", |tier| [Histogram(&tier.write_latency)])?;
    out.each("tier_audit_wrong_chunks", "Wrong bytes that the audit has caught.", audit(|it| it.wrong_chunks))?;
    out.each("tier_audit_lost_lines", "Lines that the audit could not write.", audit(|it| it.lost_lines))?;
    out.by("tier_backend_figure", "name", "A figure that the backend reports itself.", |tier| {
        tier.metrics.iter().take(MAX_BACKEND_FIGURES).map(|(name, value)| (&**name, ConstGauge::new(*value)))
    })
}

fn counter(value: u64) -> ConstCounter<u64> {
    ConstCounter::new(value)
}

fn gauge(value: u64) -> ConstGauge<u64> {
    ConstGauge::new(value)
}

struct Histogram<'a>(&'a Latency);

impl EncodeMetric for Histogram<'_> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        // The encoder wants each bucket's own count, and adds them up again.
        let mut below = 0;
        let apart = |&(bound, count)| (bound, count - std::mem::replace(&mut below, count));
        let buckets: Vec<(f64, u64)> = self.0.buckets.iter().map(apart).collect();
        encoder.encode_histogram::<NoLabelSet>(self.0.sum_seconds, self.0.count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

struct Writer<'a, 'e> {
    encoder: DescriptorEncoder<'e>,
    tiers: &'a [TierStatus],
}

impl<'a> Writer<'a, '_> {
    fn one(&mut self, name: &str, help: &str, value: impl EncodeMetric) -> fmt::Result {
        self.family(name, help, [(Vec::new(), value)])
    }

    /// A series for each tier that has a value.
    fn each<V: IntoIterator<Item: EncodeMetric>>(
        &mut self,
        name: &str,
        help: &str,
        value: impl Fn(&'a TierStatus) -> V,
    ) -> fmt::Result {
        let series = |tier: &'a TierStatus| {
            value(tier).into_iter().map(|value| (vec![("tier", &*tier.name)], value))
        };
        self.family(name, help, self.tiers.iter().flat_map(series))
    }

    /// A series for each tier and each value of one more `label`.
    fn by<M: EncodeMetric, V: IntoIterator<Item = (&'a str, M)>>(
        &mut self,
        name: &str,
        label: &'static str,
        help: &str,
        values: impl Fn(&'a TierStatus) -> V,
    ) -> fmt::Result {
        let series = |tier: &'a TierStatus| {
            let labels = move |text| vec![("tier", &*tier.name), (label, text)];
            values(tier).into_iter().map(move |(text, value)| (labels(text), value))
        };
        self.family(name, help, self.tiers.iter().flat_map(series))
    }

    fn family<'l>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Vec<(&'l str, &'l str)>, impl EncodeMetric)>,
    ) -> fmt::Result {
        let mut series = series.into_iter().peekable();
        let Some(kind) = series.peek().map(|(_, value)| value.metric_type()) else { return Ok(()) };
        let mut family = self.encoder.encode_descriptor(name, help, None, kind)?;
        series.try_for_each(|(labels, value)| value.encode(family.encode_family(&labels)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_adds_a_bounded_number_of_series() {
        let (mut report, mut tier) = (Report::default(), TierStatus::default());
        tier.name = "acme".into();
        tier.metrics = (0..1000).map(|number| (format!("n{number:03}"), 0.5)).collect();
        report.status.tiers.push(tier);
        let text = encode(report).unwrap();
        assert!(text.contains("kvrack_tier_backend_figure{tier=\"acme\",name=\"n000\"} 0.5\n"));
        assert_eq!(text.matches("kvrack_tier_backend_figure{").count(), MAX_BACKEND_FIGURES);
    }
}
