//! `kvrack status`: a running server's hits, tiers, clients and errors.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::SystemTime,
};

use kvrack_backend::{Result, show_size};
use kvrack_manager::{Latency, PinStatus, RecentError, Status, Usage};
use kvrack_server::Report;
use serde::Serialize;

use super::{
    output::{self, count, percent, plain, roughly},
    place::Place,
    table::Table,
};

type Fields = BTreeMap<String, String>;

#[derive(Serialize)]
struct Shown(Report);

pub(super) async fn run(place: Place, json: bool) -> Result<()> {
    output::report(&Shown(kvrack_server::inspect(place.socket()?).await?), json)
}

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(report) = self;
        let errors = &report.status.recent_errors;
        write!(f, "{}\n{}", summary(report), tiers(report))?;
        for tier in &report.status.tiers {
            if tier.direct == Some(false) {
                let way = "behind a server, chunks reach a GPU through the pool and not directly";
                writeln!(f, "note: tier {:?}: {way}", tier.name)?;
            }
            if tier.pinned_bytes > 0 {
                let [held, limit] = [tier.pinned_bytes, tier.pin_limit_bytes].map(show_size);
                writeln!(f, "pins: tier {:?}: {held} of {limit}", tier.name)?;
            }
            if let Some(budget) = &tier.write_budget {
                let [a_day, credit] = [budget.bytes_a_day, budget.credit_bytes].map(show_size);
                let declined = count(tier.declined_writes);
                let counts =
                    format!("{a_day} a day, {credit} of credit, {declined} writes declined");
                writeln!(f, "budget: tier {:?}: {counts}", tier.name)?;
            }
            if let Some(audit) = &tier.audit {
                let (name, path) = (&tier.name, plain(&audit.path));
                let [lines, lost, wrong] =
                    [audit.lines, audit.lost_lines, audit.wrong_chunks].map(count);
                let counts = format!("{lines} lines in {path}, {lost} lost, {wrong} wrong chunks");
                writeln!(f, "audit: tier {name:?}: {counts}")?;
            }
            for (name, value) in &tier.metrics {
                writeln!(f, "metric: tier {:?}: {} = {value}", tier.name, plain(name))?;
            }
            let notices = tier.notices.iter().map(|notice| ("note", notice));
            // Another tier's errors may have pushed this one's off the list.
            let is_listed = errors.iter().any(|error| error.tier == tier.name);
            let last_error = tier.last_error.iter().filter(|_| !is_listed);
            for (kind, text) in notices.chain(last_error.map(|error| ("last error", error))) {
                writeln!(f, "{kind}: tier {:?}: {}", tier.name, plain(text))?;
            }
        }
        let Status { by_model: models, by_tenant: tenants, pins: pinned, .. } = &report.status;
        if !models.is_empty() {
            write!(f, "\n{}\n{}", usage("model", models), usage("tenant", tenants))?;
        }
        if !pinned.is_empty() {
            write!(f, "\n{}", pins(pinned))?;
        }
        if !errors.is_empty() {
            write!(f, "\n{}", recent(errors))?;
        }
        if report.clients.is_empty() {
            return writeln!(f, "\nThere are no clients.");
        }
        let mut known = Vec::new();
        write!(f, "\n{}", clients(report, &mut known))?;
        if known.is_empty() { Ok(()) } else { write!(f, "\n{}", namespaces(&known)) }
    }
}

fn summary(Report { server, status, .. }: &Report) -> Table {
    let about = format!("kvrack {}, pid {}, at {}", server.version, server.pid, server.socket);
    let mut table = Table::new(&["server", &about], &[]);
    table.row(["up", &roughly(status.uptime_seconds)]);
    table.row(["config", &server.config]);
    if server.started_by_engine {
        table.row(["started by", "an engine, so `kvrack serve` can take its place"]);
    }
    if let Some(address) = server.http {
        table.row(["page", &format!("http://{address}/")]);
    }
    let (loaded, asked) = (status.loaded_tokens, status.looked_up_tokens);
    let mut supplied = format!("{} tokens", count(loaded));
    if asked > 0 {
        supplied += &format!(", {} of the {} looked up", percent(loaded, asked), count(asked));
    }
    table.row(["loaded", &supplied]);
    table.row(["traffic", &traffic(status)]);
    let pool = &status.pool;
    let [used, mapped, most] =
        [pool.used_bytes, pool.mapped_bytes, pool.capacity_bytes].map(show_size);
    table.row(["pool", &format!("{used} used, {mapped} mapped, of {most}")]);
    if pool.retiring_bytes > 0 {
        let held = show_size(pool.retiring_bytes);
        table.row(["retiring", &format!("{held}, which a client or a backend still holds")]);
    }
    let [hits, asked, stored, dropped] =
        [status.hit_chunks, status.looked_up_chunks, status.stored_chunks, status.dropped_chunks]
            .map(count);
    table.row(["chunks", &format!("{hits} found of {asked}, {stored} stored, {dropped} dropped")]);
    table
}

fn traffic(Status { tiers, .. }: &Status) -> String {
    let loaded = show_size(tiers.iter().map(|tier| tier.hit_bytes).sum());
    let written = show_size(tiers.iter().map(|tier| tier.written_bytes).sum());
    format!("{loaded} loaded, {written} written")
}

fn tiers(report: &Report) -> Table {
    let mean = |latency: &Latency| match latency.count {
        0 => "-".into(),
        calls => roughly(latency.sum_seconds / calls as f64),
    };
    let figures = [
        "chunks", "used", "capacity", "full", "hits", "evicted", "queued", "read", "write", "lost",
    ];
    let mut table = Table::new(&["tier", "type", "state"], &figures);
    for tier in &report.status.tiers {
        table.row([
            tier.name.clone(),
            tier.backend.clone(),
            format!("{:?}", tier.state).to_lowercase(),
            count(tier.chunks),
            show_size(tier.used_bytes),
            output::capacity(tier.capacity_bytes, tier.shared, tier.read_only),
            tier.capacity_bytes.map_or("-".into(), |capacity| percent(tier.used_bytes, capacity)),
            count(tier.hit_chunks),
            count(tier.evicted_chunks),
            show_size(tier.queued_bytes),
            mean(&tier.read_latency),
            mean(&tier.write_latency),
            count(tier.dropped_writes + tier.failed_writes + tier.damaged_chunks),
        ]);
    }
    table
}

fn usage(kind: &str, rows: &[Usage]) -> Table {
    let mut table = Table::new(&[kind], &["size", "looked up", "hits", "tokens saved"]);
    for row in rows {
        let (asked, saved) = (count(row.looked_up_tokens), count(row.loaded_tokens));
        let hits = percent(row.hit_tokens, row.looked_up_tokens);
        table.row([&row.name, &show_size(row.bytes), &asked, &hits, &saved]);
    }
    table
}

fn pins(pins: &[PinStatus]) -> Table {
    let mut table = Table::new(&["pin", "model", "tenant"], &["tokens", "held", "time left"]);
    for pin in pins {
        let left =
            pin.expires.map_or("-".into(), |end| roughly(end.saturating_sub(now()).max(1) as f64));
        table.row([
            &pin.id,
            &pin.model,
            &pin.tenant,
            &count(pin.tokens),
            &count(pin.held_tokens),
            &left,
        ]);
    }
    table
}

/// In seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn recent(errors: &[RecentError]) -> Table {
    let mut table = Table::new(&["last", "tier", "times", "error"], &[]);
    for error in errors {
        let ago = format!("{} ago", roughly(now().saturating_sub(error.time).max(1) as f64));
        table.row([&ago, &error.tier, &count(error.count), &error.message]);
    }
    table
}

/// Numbers the namespaces as it meets them, so that clients which can share chunks share a number.
fn clients<'a>(report: &'a Report, known: &mut Vec<&'a Fields>) -> Table {
    let mut table =
        Table::new(&["client", "user", "state", "namespaces"], &["leases", "grants", "granted"]);
    for client in &report.clients {
        let number = |fields| {
            let at = known.iter().position(|other| *other == fields).unwrap_or_else(|| {
                known.push(fields);
                known.len() - 1
            });
            (at + 1).to_string()
        };
        table.row([
            client.pid.map_or("in another container".into(), |pid| format!("pid {pid}")),
            client.user.clone(),
            if client.connected { "connected" } else { "disconnected" }.into(),
            client.namespaces.iter().map(number).collect::<Vec<_>>().join(", "),
            count(client.leases),
            count(client.grants),
            show_size(client.granted_bytes),
        ]);
    }
    table
}

/// A star marks each field in which namespaces of one model differ.
fn namespaces(known: &[&Fields]) -> Table {
    let mut table = Table::new(&["namespace", "field", "value"], &[]);
    for (at, fields) in known.iter().enumerate() {
        let peers: Vec<_> =
            known.iter().filter(|it| it.get("model") == fields.get("model")).collect();
        let names: BTreeSet<_> = peers.iter().flat_map(|peer| peer.keys()).collect();
        for (row, name) in names.into_iter().enumerate() {
            let differs = peers.iter().any(|peer| peer.get(name) != fields.get(name));
            table.row([
                if row == 0 { (at + 1).to_string() } else { String::new() },
                format!("{name}{}", if differs { " *" } else { "" }),
                fields.get(name).cloned().unwrap_or("-".into()),
            ]);
        }
    }
    table
}
