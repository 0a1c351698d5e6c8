//! The list of checks, each with the rule that it holds.

mod concurrency;
mod records;
mod recovery;

use futures_util::future::BoxFuture;

use crate::{report::Outcome, subject::Subject};

pub(crate) struct Check {
    pub(crate) name: &'static str,
    pub(crate) meaning: &'static str,
    pub(crate) run: for<'a> fn(&'a Subject<'a>) -> BoxFuture<'a, Outcome>,
}

macro_rules! checks {
    ($($module:ident::$name:ident: $meaning:literal,)*) => {
        &[$(Check {
            name: stringify!($name),
            meaning: $meaning,
            run: |subject| Box::pin($module::$name(subject)),
        }),*]
    };
}

pub(crate) const CHECKS: &[Check] = checks! {
    records::sizes: "A payload of any length, with a header of any length, must come back as it \
        was stored, into a buffer that may be longer. Otherwise its chunks are never hits.",
    records::large_record: "Every length up to `max_payload` must work. Real chunks are tens of \
        megabytes; lower `max_payload` if the store cannot take them.",
    records::similar_keys: "All 32 bytes of a key count. Otherwise one chunk replaces another.",
    records::mixed_batch: "A batch gets one result for each item, in order, and an absent key is \
        no error. Otherwise answers reach the wrong chunks, or a miss counts against the tier.",
    records::overwrite: "A put replaces the key's record, whatever the two lengths. Otherwise a \
        damaged chunk can never be mended.",
    records::remove: "A removed record is gone, its neighbours stay, and removing an absent key \
        is no error. Otherwise eviction frees nothing, or too much.",
    records::short_buffer: "A record that is longer than its buffer is `Damaged`, and spares the \
        rest of the batch. Any other answer passes off part of a chunk, or bypasses a sound tier.",
    records::lend: "Pool storage lends each stored payload, which outlives its removal. Otherwise \
        RAM hits fail, or change under their reader.",
    concurrency::concurrent_keys: "Calls come concurrently, and must not disturb each other. \
        Otherwise chunks are lost or mixed under load.",
    concurrency::contended_key: "A key that several write at once holds one of their records, \
        whole. Otherwise a header is paired with another record's payload.",
    concurrency::dropped_calls: "A dropped call keeps its buffers until its I/O has ended, and \
        leaves the backend usable. Otherwise it reads or writes memory that has a new owner.",
    recovery::scan: "A scan lists each record that is there throughout exactly once, with its \
        header and length. Otherwise a restart loses chunks, or miscounts the space.",
    recovery::reopen: "Flushed puts and removes survive a close and an open, under the same \
        `store_id`. Otherwise a restart finds the tier cold, or finds cleared chunks in it.",
    recovery::steady_limits: "The limits in `info` never change. The manager reads them once.",
};
