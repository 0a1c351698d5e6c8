//! The counts that a replay reports: those of its servers, less what they had counted before it.

use kvrack_manager::{Latency, Status, TierStatus};

pub(super) fn since(before: &Status, mut now: Status) -> Status {
    subtract([
        (&mut now.looked_up_chunks, before.looked_up_chunks),
        (&mut now.stored_chunks, before.stored_chunks),
        (&mut now.dropped_chunks, before.dropped_chunks),
    ]);
    now.tiers.iter_mut().zip(&before.tiers).for_each(|(now, before)| of_tier(now, before));
    now
}

/// With several servers, each tier's name starts with its server's number.
pub(super) fn of_all(servers: Vec<Status>) -> Status {
    let (mut all, is_fleet) = (Status::default(), servers.len() > 1);
    for (number, mut server) in (1..).zip(servers) {
        all.looked_up_chunks += server.looked_up_chunks;
        all.stored_chunks += server.stored_chunks;
        all.dropped_chunks += server.dropped_chunks;
        if is_fleet {
            server.tiers.iter_mut().for_each(|tier| tier.name = format!("{number}/{}", tier.name));
        }
        all.tiers.append(&mut server.tiers);
    }
    all
}

fn of_tier(now: &mut TierStatus, before: &TierStatus) {
    subtract([
        (&mut now.hit_chunks, before.hit_chunks),
        (&mut now.hit_bytes, before.hit_bytes),
        (&mut now.written_chunks, before.written_chunks),
        (&mut now.written_bytes, before.written_bytes),
        (&mut now.evicted_chunks, before.evicted_chunks),
        (&mut now.skipped_writes, before.skipped_writes),
        (&mut now.dropped_writes, before.dropped_writes),
        (&mut now.declined_writes, before.declined_writes),
        (&mut now.failed_writes, before.failed_writes),
        (&mut now.failed_reads, before.failed_reads),
        (&mut now.damaged_chunks, before.damaged_chunks),
    ]);
    let reasons = now.removed.iter_mut();
    subtract(reasons.filter_map(|(reason, now)| Some((now, *before.removed.get(reason)?))));
    of_calls(&mut now.read_latency, &before.read_latency);
    of_calls(&mut now.write_latency, &before.write_latency);
}

fn of_calls(now: &mut Latency, before: &Latency) {
    let buckets = now.buckets.iter_mut().zip(&before.buckets);
    subtract(buckets.map(|((_, now), (_, before))| (now, *before)));
    subtract([(&mut now.count, before.count)]);
    now.sum_seconds = (now.sum_seconds - before.sum_seconds).max(0.0);
}

/// A server that has restarted meanwhile may have counted less.
fn subtract<'a>(counts: impl IntoIterator<Item = (&'a mut u64, u64)>) {
    counts.into_iter().for_each(|(now, before)| *now = now.saturating_sub(before));
}
