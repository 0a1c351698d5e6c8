//! The checks. They know the promises and the faults that were injected, and no eviction policy.
//!
//! Each submodule keeps track of one promise. This file passes the events on to them.

mod capacity;
mod clears;
mod durability;
mod leases;
mod rest;

use futures_util::FutureExt;
use kvrack_backend::ErrorKind;
use kvrack_manager::{Manager, Scope, Status, TierState};

pub(crate) use self::{
    capacity::{Capacities, Owned, check_disk_contents},
    clears::Clears,
    durability::Durability,
    leases::Leases,
    rest::check_at_rest,
};
use crate::{
    backend::Item,
    calls::{Call, Device, Op},
    catalog::{CATALOG, Generation, RecordId, generation_of, owners_in},
    clients::ClientId,
    medium::Stored,
    setup::Ending,
    tally::Count,
    world::{Millis, World},
};

pub(crate) fn status_of(manager: &Manager) -> Status {
    manager.status().now_or_never().expect("the status had to wait").unwrap()
}

/// After every step.
pub(crate) fn check_status(world: &mut World, status: &Status) {
    let now = world.now();
    for tier in &status.tiers {
        if tier.state != TierState::Ready {
            world.life.leases.saw_outage(tier.name == "disk", now);
        }
        world.life.capacities.check(tier, &mut world.tally);
    }
}

/// When a backend call begins.
pub(crate) fn check_call(world: &mut World, call: &Call) {
    let (setup, now) = (world.life.setup, world.now());
    assert!(call.records.len() <= setup.max_batch, "call {} has too many items", call.id);
    if !call.op.changes_records() {
        return;
    }
    let is_read_only = call.device == Device::Shared && setup.shared.is_some_and(|it| it.read_only);
    assert!(!is_read_only, "call {} writes to a read-only tier", call.id);
    let is_rival = |other: &&Call| {
        other.device == call.device && other.op.changes_records() && !other.is_overdue(now)
    };
    let mut rivals = world.life.calls.iter().filter(is_rival).peekable();
    world.tally.add(Count::ConcurrentWrite, rivals.peek().is_some());
    for other in rivals {
        let common = other.records.iter().find(|record| call.records.contains(record));
        assert!(common.is_none(), "calls {} and {} both write {common:?}", other.id, call.id);
    }
}

/// Before a put or a remove takes effect.
pub(crate) fn before_write(
    world: &mut World,
    device: Device,
    record: RecordId,
    put: Option<&Stored>,
) {
    let is_right = put.is_none_or(|stored| generation_of(record, &stored.payload).is_some());
    assert!(is_right, "record {record} was written with wrong bytes");
    if device == Device::Disk {
        // Stores that passed over the spoiled record until now have not written it.
        if world.disk.is_spoiled(&CATALOG.records[record].key) {
            world.durability.excuse(record, world.now());
        }
        let is_owed = world.durability.is_owed(record);
        assert!(put.is_some() || !is_owed, "the flushed record {record} was removed");
    }
}

/// When a backend call answers, for each of its items.
pub(crate) fn hear_answer(world: &mut World, call: &Call, item: &Item) {
    let now = world.now();
    let is_disk = call.device == Device::Disk;
    if is_disk && call.op == Op::Put && item.error == Some(ErrorKind::Full) {
        world.durability.disk_is_full();
    }
    if is_given_up_on(world, call) {
        world.life.leases.saw_outage(false, now);
    }
    let Some(record) = item.record else { return };
    // A host that has not heard of a clear may replace a leased record with one from before it.
    let floor = world.clears.floor(CATALOG.records[record].owner);
    let is_outdated = !is_disk && item.generation.is_some_and(|it| it < floor);
    if item.error.is_some() || item.is_spoiled || is_outdated {
        world.life.leases.disturb(record, now);
    }
    if !is_disk {
        if let Some(generation) = item.generation {
            world.clears.commit(record, generation);
        }
    } else if call.op.changes_records() {
        let is_clean = item.error.is_none() && !call.is_overdue(now);
        world.life.capacities.wrote(record, is_clean);
    } else if item.is_spoiled {
        world.durability.excuse(record, now);
    } else if call.op.reads_records() && item.error.is_some() {
        world.durability.read_failed(record, now);
    }
}

/// When a lookup or a claim that `began` then has returned. A chunk is one record for each rank.
pub(crate) fn check_hit(world: &mut World, chunks: &[Vec<RecordId>], hit: usize, began: Millis) {
    assert!(hit <= chunks.len(), "a hit of {hit} chunks, where {} were asked for", chunks.len());
    // A hit in a shared tier is only an upper bound.
    if world.life.setup.shared.is_none() {
        chunks[..hit].iter().flatten().for_each(|record| world.clears.check_hit(*record, began));
    }
    if !world.life.is_closing && world.life.leases.disk_was_ready_since(began) {
        let is_owed = |ranks: &&Vec<_>| ranks.iter().all(|it| world.durability.is_owed(*it));
        let owed = chunks.iter().take_while(is_owed).count();
        assert!(hit >= owed, "a hit of {hit} chunks, where {:?} are flushed", &chunks[..owed]);
        world.tally.add(Count::OwedHit, owed);
    }
}

/// Whether this is a read of the shared tier that has taken so long that loads need not wait.
fn is_given_up_on(world: &World, call: &Call) -> bool {
    let timeout = world.life.setup.timeout;
    (call.device, call.op) == (Device::Shared, Op::Get)
        && world.now() + timeout >= call.deadline + timeout / 10
}

/// Whether the lease that was asked for `since` must still give this record.
pub(crate) fn is_owed_by_lease(world: &World, record: RecordId, since: Millis) -> bool {
    !world.life.is_closing
        && !world.life.calls.iter().any(|call| is_given_up_on(world, call))
        && !world.clears.is_running(CATALOG.records[record].owner)
        && world.life.leases.is_undisturbed(record, since, world.now())
}

/// When a load has given a chunk. `floor` is [`Clears::floor`] from before it was asked for.
pub(crate) fn check_loaded(world: &mut World, record: RecordId, bytes: &[u8], floor: Generation) {
    let generation = generation_of(record, bytes);
    let generation = generation.unwrap_or_else(|| panic!("record {record} has wrong bytes"));
    let is_current = generation >= floor;
    assert!(is_current, "record {record} is of generation {generation}, from before clear {floor}");
    world.tally.note(Count::Checked);
    world.tally.add(Count::AfterClear, floor > 0);
    match world.durability.survived(record) {
        Some(Ending::Kill) => world.tally.note(Count::OwedAfterKill),
        Some(Ending::PowerLoss) => world.tally.note(Count::OwedAfterPowerLoss),
        _ => {}
    }
}

/// When a flush or a close has returned, or has been dropped.
pub(crate) fn end_flush(world: &mut World, client: ClientId, succeeded: bool) {
    for record in world.durability.end_flush(client, succeeded, world.now()) {
        let entry = &CATALOG.records[record];
        if world.disk.is_spoiled(&entry.key) || world.clears.is_running(entry.owner) {
            continue;
        }
        let floor = world.clears.floor(entry.owner);
        for (records, what) in [(&world.disk.durable, "durable"), (&world.disk.live, "stored")] {
            let generation =
                records.get(&entry.key).and_then(|it| generation_of(record, &it.payload));
            let is_there = generation.is_some_and(|it| it >= floor);
            assert!(is_there, "a flush covered record {record}, which is not {what}");
        }
        world.durability.owe(record);
        world.tally.note(Count::Durable);
    }
}

/// When a clear begins and when it ends, since it takes effect at some time between.
pub(crate) fn excuse_scope(world: &mut World, scope: &Scope) {
    let (now, owners): (_, Vec<_>) = (world.now(), owners_in(scope).collect());
    for (record, entry) in CATALOG.records.iter().enumerate() {
        if owners.contains(&entry.owner) {
            world.durability.excuse(record, now);
            world.life.leases.disturb(record, now);
        }
    }
}
