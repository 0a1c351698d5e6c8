//! The task that works off one tier's queue, and brings the tier back after it was bypassed.

use std::{
    slice,
    sync::{Arc, atomic::Ordering::Release},
    time::Duration,
};

use kvrack_backend::{ErrorKind, Key, Reason, Result};

use super::{
    Outcome, pass_over, recover, timed,
    upload::{Put, Upload},
};
use crate::{
    chunk::Chunk,
    hub::Hub,
    state::{Call, Reply, State},
};

/// How often a put that found the backend full is tried again, after more has been evicted.
const RETRIES_WHEN_FULL: u8 = 3;

enum Step {
    Start(Call),
    Wait,
    Heal(Duration),
    Stop,
}

pub(crate) async fn run_writer(hub: Arc<Hub>, tier: usize) {
    let wake = hub.state.lock().lanes[tier].queue.wake.clone();
    loop {
        match next_step(&hub, tier) {
            Step::Start(call) => drop(tokio::spawn(make(hub.clone(), tier, call))),
            Step::Wait => wake.notified().await,
            Step::Heal(pause) => {
                // Its queue has been given up, so nothing need wait for that any more.
                hub.progress.notify_waiters();
                log_bypass(&hub, tier);
                tokio::select! {
                    () = heal(&hub, tier, pause) => {}
                    _ = hub.closing.wait() => {}
                }
            }
            Step::Stop => return log_bypass(&hub, tier),
        }
    }
}

/// Warns once of each bypass, outside the lock, since a subscriber may wait for its output.
pub(crate) fn log_bypass(hub: &Hub, tier: usize) {
    let cause = hub.state.lock().lanes[tier].unlogged_bypass.take();
    if let Some(cause) = cause {
        tracing::warn!("tier {:?} is bypassed until it heals: {cause}", hub.tiers[tier].name);
    }
}

fn next_step(hub: &Hub, tier: usize) -> Step {
    let mut state = hub.state.lock();
    let (ready, closed) = (state.ready.contains(tier), state.closed);
    let lane = &mut state.lanes[tier];
    if !ready {
        return if closed { Step::Stop } else { Step::Heal(lane.breaker.next_pause()) };
    }
    match lane.queue.next(hub.tiers[tier].max_batch()) {
        Some(call) => Step::Start(call),
        None if closed && lane.queue.is_idle() => Step::Stop,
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

async fn put(hub: &Hub, tier: usize, call: u64, chunks: Vec<Arc<Chunk>>) {
    let keys: Vec<_> = chunks.iter().map(|chunk| chunk.meta.key).collect();
    let bytes = chunks.iter().map(|chunk| chunk.meta.len as u64).sum();
    let bare = hub.tiers[tier].keeps_pool_buffers();
    let on_device = chunks.iter().any(|chunk| chunk.is_on_device());
    let segments = hub.tiers[tier].segments.clone();
    let upload = hub.tiers[tier].is_shared().then(|| Upload::of(&hub.state.lock(), tier, &chunks));
    let write = hub.tiers[tier].batch(keys.len(), |backend| async move {
        segments.register(chunks.iter().map(|chunk| chunk.payload.segment())).await;
        let records = match bare {
            true => chunks.into_iter().map(|chunk| Ok(chunk.bare_record())).collect(),
            false => {
                let sum = move || chunks.iter().map(|chunk| chunk.record()).collect::<Result<_>>();
                pass_over(bytes, on_device, sum).await?
            }
        };
        Ok(match upload {
            Some(upload) => upload.send(&*backend, records?).await,
            None => backend
                .put(records?)
                .await
                .into_iter()
                .map(|it| it.map(|()| Put::Written))
                .collect(),
        })
    });
    let (Outcome { result: results, overdue }, time) = timed(write).await;
    {
        let mut state = hub.state.lock();
        state.lanes[tier].writes.add(time);
        let mut written = keys.iter().filter_map(|key| state.lanes[tier].queue.unwritten(key));
        if bare && written.any(|chunk| hub.pool.is_leaving(&chunk.payload)) {
            hub.stragglers.fetch_add(1, Release);
        }
        state.lanes[tier].queue.put_settled(call, &keys);
        state.judge(tier, &results, overdue.is_some());
        keys.iter().zip(results).for_each(|(key, result)| settle(&mut state, tier, *key, result));
        if overdue.is_none() {
            return state.lanes[tier].queue.put_ended(bytes);
        }
        state.lanes[tier].queue.stick(&keys);
    }
    outwait(hub, tier, keys, overdue).await;
    hub.state.lock().lanes[tier].queue.put_ended(bytes);
}

fn settle(state: &mut State, tier: usize, key: Key, result: Result<Put>) {
    let lane = &mut state.lanes[tier];
    let Some(len) = lane.queue.awaited_len(&key) else { return };
    let error = match result {
        Ok(put) => {
            lane.queue.confirm(&key);
            lane.known.trust(&key);
            match put {
                Put::Written => {
                    lane.totals.written_chunks += 1;
                    lane.totals.written_bytes += len as u64;
                }
                Put::Present => lane.totals.skipped_writes += 1,
            }
            return;
        }
        Err(error) => error,
    };
    // The device has less room than the tier was promised, so the tier makes do with less.
    let retried = error.kind() == ErrorKind::Full
        && state.ready.contains(tier)
        && state.evict(tier, len, Some(&key))
        && state.lanes[tier].queue.retry(&key, RETRIES_WHEN_FULL);
    if !retried {
        state.discard(tier, key, Reason::WriteFailed);
    }
}

async fn remove(hub: &Hub, tier: usize, keys: Vec<Key>) {
    // A chunk leaves only this host's index. Other hosts may want its record.
    if hub.tiers[tier].is_shared() {
        return hub.state.lock().lanes[tier].queue.remove_settled();
    }
    let sent = keys.clone();
    let call =
        hub.tiers[tier].batch(keys.len(), |backend| async move { Ok(backend.remove(sent).await) });
    let Outcome { result: results, overdue } = call.await;
    {
        let mut state = hub.state.lock();
        // Removing needs no room and little else, so its success says nothing of a tier's health.
        if results.iter().any(Result::is_err) {
            state.judge(tier, &results, overdue.is_some());
        }
        let lane = &mut state.lanes[tier];
        lane.queue.remove_settled();
        if overdue.is_none() {
            let failed = keys.iter().zip(&results).filter(|(_, result)| result.is_err());
            return lane.leftovers.extend(failed.map(|(key, _)| key));
        }
        lane.queue.stick(&keys);
    }
    outwait(hub, tier, keys, overdue).await;
}

/// Waits for a call that was given up on, and then removes whatever it has left behind.
async fn outwait(hub: &Hub, tier: usize, keys: Vec<Key>, call: Option<impl Future>) {
    hub.progress.notify_waiters();
    if let Some(call) = call {
        call.await;
    }
    let mut state = hub.state.lock();
    for key in keys {
        state.lanes[tier].queue.unstick(&key);
        state.sweep(tier, key);
    }
}

async fn flush(hub: &Hub, tier: usize, reply: Reply) {
    let call = hub.tiers[tier].call(|backend| async move { backend.flush().await });
    let Outcome { result, overdue } = call.await;
    if result.is_err() {
        hub.state.lock().judge(tier, slice::from_ref(&result), overdue.is_some());
    }
    let _ = reply.send(result);
}

/// Tries a bypassed tier with a call of its own, so that no request has to wait to find out.
async fn heal(hub: &Hub, tier: usize, pause: Duration) {
    tokio::time::sleep(pause).await;
    let (recovered, reading) = {
        let lane = &hub.state.lock().lanes[tier];
        (lane.recovered, lane.reading)
    };
    // Reads that never ended still hold pool memory, and more of them would take it all.
    if reading >= hub.window {
        return;
    }

    let result = match recovered {
        true => hub.tiers[tier].ping().await,
        false => recover(hub, tier).await,
    };
    let mut state = hub.state.lock();
    match result {
        Ok(()) => {
            state.lanes[tier].breaker.healed();
            // A shared store may have come back empty.
            state.expire(tier, Duration::ZERO);
            state.ready.insert(tier);
            state.retry_leftovers(tier, usize::MAX);
            drop(state);
            tracing::info!("tier {:?} is back", hub.tiers[tier].name);
        }
        Err(error) => state.note_error(tier, &error),
    }
}
