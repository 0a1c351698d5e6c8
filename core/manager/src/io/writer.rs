//! The task that works off one tier's debts and its queue.

use std::{slice, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Key, Result, show_size};
use kvrack_chunk::Chunk;

use super::{
    probe::probe,
    upload::{Put, upload, write},
};
use crate::{
    hub::Hub,
    outage,
    state::{BATCH, State},
    tier::{Access, Call, Outcome, Reply},
};

/// How often a put that found the backend full is tried again, after more has been evicted.
const RETRIES_WHEN_FULL: u8 = 3;

enum Step {
    Start(Call),
    Yield,
    Wait,
    Probe(Duration),
    Stop,
}

pub(crate) async fn run_writer(hub: Arc<Hub>, tier: usize) {
    let wake = hub.state.lock().traffic[tier].queue.wake.clone();
    loop {
        match next_step(&hub, tier) {
            Step::Start(call) => drop(tokio::spawn(make(hub.clone(), tier, call))),
            Step::Yield => tokio::task::yield_now().await,
            Step::Wait => wake.notified().await,
            Step::Probe(pause) => {
                // Its queue has been given up, so nothing need wait for that any more.
                hub.progress.notify_waiters();
                tokio::select! {
                    () = probe(&hub, tier, pause) => {}
                    _ = hub.closing.wait() => {}
                }
            }
            Step::Stop => return,
        }
    }
}

fn next_step(hub: &Hub, tier: usize) -> Step {
    let mut state = hub.state.lock();
    let (is_closed, now) = (state.is_closed, state.index.now().real);
    if !state.writable().contains(tier) {
        let pause = state.traffic[tier].health.next_pause(now);
        return if is_closed { Step::Stop } else { Step::Probe(pause) };
    }
    let paid = state.pay_debts(tier);
    if paid > 0 {
        hub.progress.notify_waiters();
    }
    match state.traffic[tier].queue.next(hub.tiers[tier].max_batch()) {
        Some(call) => Step::Start(call),
        None if paid == BATCH => Step::Yield,
        None if is_closed && state.traffic[tier].is_idle() => Step::Stop,
        None => Step::Wait,
    }
}

async fn make(hub: Arc<Hub>, tier: usize, call: Call) {
    match call {
        Call::Put(call, chunks) => put(&hub, tier, call, chunks).await,
        Call::Remove(keys) => remove(&hub, tier, keys).await,
        Call::Flush(reply) => flush(&hub, tier, reply).await,
    }
    hub.progress.notify_waiters();
}

async fn put(hub: &Arc<Hub>, tier: usize, call: u64, chunks: Vec<Arc<Chunk>>) {
    let keys: Vec<_> = chunks.iter().map(|chunk| chunk.meta.key).collect();
    let bytes = chunks.iter().map(|chunk| chunk.meta.len as u64).sum();
    let task = hub.clone();
    let write = hub.tiers[tier].batch(keys.len(), |_| async move {
        match task.tiers[tier].is_shared() {
            true => upload(&task, tier, chunks).await,
            false => write(&task, tier, chunks).await,
        }
    });
    let Outcome { result: results, time, overdue } = write.await;
    {
        let mut state = hub.state.lock();
        state.traffic[tier].counters.writes.add(time);
        state.traffic[tier].queue.put_settled(call, &keys);
        outage::judge(&mut state, tier, Access::Write, &results, overdue.is_some());
        keys.iter().zip(results).for_each(|(key, it)| end_put(hub, &mut state, tier, key, it));
        if overdue.is_none() {
            return state.traffic[tier].queue.put_ended(bytes);
        }
        state.traffic[tier].queue.stick(&keys);
    }
    await_late_call(hub, tier, keys.clone(), overdue).await;
    let mut state = hub.state.lock();
    state.traffic[tier].queue.put_ended(bytes);
    // No other put of these keys could be made until now.
    keys.iter().for_each(|key| state.owe_again(tier, key));
}

fn end_put(hub: &Hub, state: &mut State, tier: usize, key: &Key, result: Result<Put>) {
    let traffic = &mut state.traffic[tier];
    let Some(len) = traffic.queue.awaited_len(key) else { return };
    match result {
        Ok(put) => {
            traffic.queue.confirm(key);
            traffic.shared.note_sound(key);
            let (Put::Written(stored) | Put::Present(stored)) = put;
            match put {
                Put::Written(_) => traffic.counters.written(len),
                Put::Present(_) => traffic.counters.totals.skipped_writes += 1,
            }
            let size = |len| hub.tiers[tier].info.footprint.of(len);
            let written = match put {
                Put::Written(_) => size(len.saturating_sub(stored.saved as usize)),
                Put::Present(_) => 0,
            };
            state.budgets.refund(tier, size(len) - written);
            if hub.tiers[tier].is_shared() || !hub.tiers[tier].codec.is_plain() {
                state.set_stored(tier, key, stored);
            }
        }
        Err(error) => {
            // The device has less room than the tier was promised, so the tier makes do with less.
            let is_full = error.kind() == ErrorKind::Full && !hub.tiers[tier].is_shared();
            if is_full {
                note_full(hub, state, tier, &error);
            }
            let is_retried = is_full
                && state.writable().contains(tier)
                && state.evict_bytes(tier, len, Some(key))
                && state.traffic[tier].queue.retry(key, RETRIES_WHEN_FULL);
            if !is_retried {
                state.fail_write(tier, key);
            }
        }
    }
}

/// Warns once of a backend that has no room although its tier is a tenth or more below its capacity.
fn note_full(hub: &Hub, state: &mut State, tier: usize, error: &Error) {
    let (name, capacity) = (&hub.tiers[tier].name, hub.tiers[tier].capacity());
    let used = state.index.space(tier).used().saturating_sub(state.traffic[tier].queue.bytes());
    if used <= capacity - capacity / 10 {
        let notice = format!(
            "it has run out of room at {} of its {}, and evicts to stay below that; free space on \
             its device, or lower its capacity: {error}",
            show_size(used),
            show_size(capacity)
        );
        if state.traffic[tier].counters.full_early.is_none() {
            state.warnings.push(format!("tier {name:?}: {notice}"));
        }
        state.traffic[tier].counters.full_early = Some((used, notice));
    }
}

async fn remove(hub: &Hub, tier: usize, keys: Vec<Key>) {
    let Outcome { result: results, overdue, .. } = hub.tiers[tier].remove(keys.clone()).await;
    {
        let mut state = hub.state.lock();
        // Removing needs no room and little else, so its success says nothing of a tier's health.
        if results.iter().all(Result::is_err) {
            outage::judge(&mut state, tier, Access::Write, &results, overdue.is_some());
        }
        let traffic = &mut state.traffic[tier];
        traffic.queue.remove_settled();
        if overdue.is_none() {
            let failed = keys.iter().zip(&results).filter(|(_, result)| result.is_err());
            return traffic.leftovers.extend(failed.map(|(key, _)| key));
        }
        traffic.queue.stick(&keys);
    }
    await_late_call(hub, tier, keys, overdue).await;
}

/// Waits for a call that was given up on, and then removes whatever it has left behind.
async fn await_late_call(hub: &Hub, tier: usize, keys: Vec<Key>, call: Option<impl Future>) {
    hub.progress.notify_waiters();
    if let Some(call) = call {
        call.await;
    }
    let mut state = hub.state.lock();
    for key in keys {
        state.traffic[tier].queue.unstick(&key);
        state.sweep(tier, key);
    }
}

async fn flush(hub: &Hub, tier: usize, reply: Reply) {
    let call = hub.tiers[tier].call(|backend| async move { backend.flush().await });
    let Outcome { result, overdue, .. } = call.await;
    if result.is_err() {
        outage::judge(
            &mut hub.state.lock(),
            tier,
            Access::Write,
            slice::from_ref(&result),
            overdue.is_some(),
        );
    }
    let _ = reply.send(result);
}
