//! The work that brings one backend in line with the index.
//!
//! Jobs are numbered as they come. Calls overlap, under three rules:
//!
//! - A put starts after all earlier removes have ended, so the backend has room for it.
//! - A key is in one call at a time, so its puts and removes take effect in order.
//! - A flush starts after all earlier jobs have ended or been given up on.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    mem,
    sync::Arc,
};

use kvrack_backend::{Key, Result};
use kvrack_chunk::Chunk;
use tokio::sync::{Notify, oneshot};

use super::deadline::CALL_BYTES;

/// Enough calls and bytes to keep a device busy, and few enough that each meets its deadline.
const MAX_CALLS: usize = 8;
const RUNNING_BYTES: usize = 128 << 20;
/// However small chunks are, the queue's table stays small enough to grow under the lock.
const MAX_PUTS: usize = 7 << 10;

/// The bytes that may be in calls. With large chunks that is two of them, so that the backend has
/// the next one when it ends the first.
fn running_bytes(len: usize) -> usize {
    RUNNING_BYTES.max(2 * len)
}

pub(crate) type Reply = oneshot::Sender<Result<()>>;

/// A chunk that the index counts as stored, and that the backend has not confirmed.
struct Unwritten {
    job: u64,
    /// Its number before any retry.
    first_job: u64,
    chunk: Arc<Chunk>,
    started: bool,
    retries: u8,
}

struct Flush {
    job: u64,
    /// The last job that it waits for: its own number, until an earlier put is retried.
    after: u64,
    reply: Reply,
}

/// A call that the queue has started. It is known by the number of its first job.
pub(crate) enum Call {
    Put(u64, Vec<Arc<Chunk>>),
    Remove(Vec<Key>),
    Flush(Reply),
}

#[derive(Default)]
pub(crate) struct WriteQueue {
    jobs: u64,
    unwritten: HashMap<Key, Unwritten>,
    /// A put that `unwritten` no longer has under its number was cancelled.
    puts: VecDeque<(u64, Key)>,
    /// A clear can queue millions, and a tree grows without copying them.
    removes: BTreeMap<u64, Key>,
    flushes: VecDeque<Flush>,
    putting: Vec<(u64, usize)>,
    removing: Option<u64>,
    /// The keys in put calls that are within their deadline.
    busy: HashSet<Key>,
    /// The keys in calls that are past their deadline and have not ended. They get no other call.
    stuck: HashSet<Key>,
    /// Of queued puts and of calls that have not ended, since both hold pool memory.
    bytes: u64,
    in_staging: u64,
    in_ram: u64,
    pub(crate) wake: Arc<Notify>,
}

impl WriteQueue {
    /// Its puts may hold this much of the staging area, and this much more of what RAM caches.
    pub(crate) fn set_room(&mut self, in_staging: u64, in_ram: u64) {
        (self.in_staging, self.in_ram) = (in_staging, in_ram);
    }

    /// Whether a put of `len` bytes fits. An empty queue takes any, and a rank that `is_needed` to
    /// complete its chunk may fill it twice over.
    pub(crate) fn has_room(&self, len: usize, is_needed: bool) -> bool {
        let limit = self.in_staging + self.room_in_ram(len);
        self.fits(len, if is_needed { 2 * limit } else { limit })
    }

    /// The same for a chunk that can wait in RAM. It leaves room for those that cannot.
    pub(crate) fn has_room_for_debt(&self, len: usize) -> bool {
        self.fits(len, self.in_staging / 2 + self.room_in_ram(len))
    }

    fn room_in_ram(&self, len: usize) -> u64 {
        self.in_ram.min(running_bytes(len) as u64)
    }

    fn fits(&self, len: usize, limit: u64) -> bool {
        self.unwritten.is_empty()
            || (self.bytes + len as u64 <= limit && self.unwritten.len() < MAX_PUTS)
    }

    /// For a tier that is bypassed: whether its late puts hold so much of the pool that no more
    /// may join them.
    pub(crate) fn is_held_up(&self) -> bool {
        self.bytes > self.in_staging
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn chunks(&self) -> u64 {
        self.unwritten.len() as u64
    }

    pub(crate) fn unwritten(&self, key: &Key) -> Option<&Arc<Chunk>> {
        self.unwritten.get(key).map(|put| &put.chunk)
    }

    pub(crate) fn unstarted_keys(&self) -> Vec<Key> {
        self.puts.iter().filter(|(job, key)| self.is_live(*job, key)).map(|put| put.1).collect()
    }

    pub(crate) fn is_stuck(&self, key: &Key) -> bool {
        self.stuck.contains(key)
    }

    pub(crate) fn has_stuck_keys(&self) -> bool {
        !self.stuck.is_empty()
    }

    /// Whether no job is queued and none is awaited.
    pub(crate) fn is_idle(&self) -> bool {
        self.first_open_job().is_none() && self.flushes.is_empty()
    }

    pub(crate) fn put(&mut self, chunk: Arc<Chunk>) {
        self.push_put(chunk, self.jobs + 1, 0);
    }

    /// Cancels the key's put, if there is one. It may also remove the record `in_backend`.
    pub(crate) fn remove(&mut self, key: Key, in_backend: bool) {
        if let Some(put) = self.unwritten.remove(&key).filter(|put| !put.started) {
            self.bytes -= put.chunk.meta.len as u64;
        }
        if in_backend {
            let job = self.number();
            self.removes.insert(job, key);
        }
    }

    pub(crate) fn flush(&mut self, reply: Reply) {
        let job = self.number();
        self.flushes.push_back(Flush { job, after: job, reply });
    }

    pub(crate) fn take_flushes(&mut self) -> impl Iterator<Item = Reply> + use<> {
        mem::take(&mut self.flushes).into_iter().map(|flush| flush.reply)
    }

    /// The next call that the rules allow.
    pub(crate) fn next(&mut self, max_batch: usize) -> Option<Call> {
        (self.next_removes(max_batch).or_else(|| self.next_puts(max_batch)))
            .or_else(|| self.next_flush())
    }

    /// The length of a chunk whose put has begun, unless that has been cancelled since.
    pub(crate) fn awaited_len(&self, key: &Key) -> Option<usize> {
        self.unwritten.get(key).filter(|put| put.started).map(|put| put.chunk.meta.len)
    }

    pub(crate) fn confirm(&mut self, key: &Key) {
        self.unwritten.remove(key);
    }

    /// Queues a failed put again, unless it has been that often. Flushes wait for it.
    pub(crate) fn retry(&mut self, key: &Key, at_most: u8) -> bool {
        let Some(put) = self.unwritten.get(key).filter(|put| put.retries < at_most) else {
            return false;
        };
        let first_job = put.first_job;
        self.push_put(put.chunk.clone(), first_job, put.retries + 1);
        for flush in self.flushes.iter_mut().filter(|flush| flush.job > first_job) {
            flush.after = self.jobs;
        }
        true
    }

    /// A put call is no longer awaited: it has ended, or is past its deadline.
    pub(crate) fn put_settled(&mut self, call: u64, keys: &[Key]) {
        self.putting.retain(|(running, _)| *running != call);
        for key in keys {
            self.busy.remove(key);
        }
        self.wake.notify_one();
    }

    /// A put call has really ended.
    pub(crate) fn put_ended(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.wake.notify_one();
    }

    pub(crate) fn remove_settled(&mut self) {
        self.removing = None;
        self.wake.notify_one();
    }

    pub(crate) fn stick(&mut self, keys: &[Key]) {
        self.stuck.extend(keys);
    }

    pub(crate) fn unstick(&mut self, key: &Key) {
        self.stuck.remove(key);
    }

    fn number(&mut self) -> u64 {
        self.wake.notify_one();
        self.jobs += 1;
        self.jobs
    }

    fn push_put(&mut self, chunk: Arc<Chunk>, first_job: u64, retries: u8) {
        let (job, key) = (self.number(), chunk.meta.key);
        self.bytes += chunk.meta.len as u64;
        self.puts.push_back((job, key));
        self.unwritten.insert(key, Unwritten { job, first_job, chunk, started: false, retries });
    }

    fn is_live(&self, job: u64, key: &Key) -> bool {
        self.unwritten.get(key).is_some_and(|put| put.job == job)
    }

    fn first_open_remove(&self) -> Option<u64> {
        self.removing.or(self.removes.keys().next().copied())
    }

    fn first_open_job(&self) -> Option<u64> {
        let puts = self.putting.iter().map(|put| put.0).chain(self.puts.front().map(|put| put.0));
        puts.chain(self.first_open_remove()).min()
    }

    fn next_removes(&mut self, max_batch: usize) -> Option<Call> {
        if self.removing.is_some() {
            return None;
        }
        let mut keys = Vec::new();
        while keys.len() < max_batch
            && let Some(first) =
                self.removes.first_entry().filter(|it| !self.busy.contains(it.get()))
        {
            let (job, key) = first.remove_entry();
            // A stuck key is removed when its call ends.
            if !self.stuck.contains(&key) {
                self.removing.get_or_insert(job);
                keys.push(key);
            }
        }
        self.removing.map(|_| Call::Remove(keys))
    }

    fn next_puts(&mut self, max_batch: usize) -> Option<Call> {
        let running: usize = self.putting.iter().map(|(_, bytes)| bytes).sum();
        // Small calls are held to a few, so that what waits for them makes larger ones.
        let is_large = self.bytes as usize >= running + CALL_BYTES;
        let latest = self.putting.last().map_or(0, |(_, bytes)| *bytes);
        if (self.putting.len() >= MAX_CALLS && !is_large) || running >= running_bytes(latest) {
            return None;
        }
        let before = self.first_open_remove().unwrap_or(u64::MAX);
        let (mut call, mut chunks, mut bytes) = (None, Vec::new(), 0);
        while chunks.len() < max_batch
            && bytes < CALL_BYTES
            && let Some((job, key)) =
                self.puts.pop_front_if(|(job, key)| *job < before && !self.busy.contains(key))
        {
            if let Some(put) = self.unwritten.get_mut(&key).filter(|put| put.job == job) {
                put.started = true;
                call.get_or_insert(job);
                bytes += put.chunk.meta.len;
                chunks.push(put.chunk.clone());
                self.busy.insert(key);
            }
        }
        self.putting.push((call?, bytes));
        Some(Call::Put(call?, chunks))
    }

    fn next_flush(&mut self) -> Option<Call> {
        let open = self.first_open_job().unwrap_or(u64::MAX);
        self.flushes.pop_front_if(|flush| flush.after < open).map(|flush| Call::Flush(flush.reply))
    }
}
