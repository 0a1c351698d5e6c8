//! The list of checks, each with the rule that it holds.

mod capabilities;
mod concurrency;
mod conduct;
mod devices;
mod lending;
mod records;
mod recovery;

use futures_util::future::BoxFuture;

use crate::{report::Outcome, subject::Subject};

pub(crate) struct Check {
    pub(crate) name: &'static str,
    pub(crate) meaning: &'static str,
    pub(crate) writes: bool,
    pub(crate) run: for<'a> fn(&'a Subject<'a>) -> BoxFuture<'a, Outcome>,
}

macro_rules! checks {
    (@writes) => { true };
    (@reads) => { false };
    ($($access:ident $module:ident::$name:ident: $meaning:literal,)*) => {
        &[$(Check {
            name: stringify!($name),
            meaning: $meaning,
            writes: checks!(@$access),
            run: |subject| Box::pin($module::$name(subject)),
        }),*]
    };
}

pub(crate) const CHECKS: &[Check] = checks! {
    reads records::absent_keys: "A key that was never stored is absent, and no error. Otherwise \
        every miss counts against the tier, until it is bypassed.",
    writes records::sizes: "A payload of any length, with a header of any length, must come back as it \
        was stored, into a buffer that may be longer. Otherwise its chunks are never hits.",
    writes records::large_record: "Every length up to `max_payload` must work. Real chunks are tens of \
        megabytes; lower `max_payload` if the store cannot take them.",
    writes records::similar_keys: "All 32 bytes of a key count. Otherwise one chunk replaces another.",
    writes records::mixed_batch: "A batch gets one result for each item, in order, and an absent key is \
        no error. Otherwise answers reach the wrong chunks, or a miss counts against the tier.",
    writes records::overwrite: "A put replaces the key's record, whatever the two lengths. Otherwise a \
        damaged chunk can never be mended.",
    writes records::remove: "A removed record is gone, its neighbours stay, and removing an absent key \
        is no error. Otherwise eviction frees nothing, or too much.",
    writes records::short_buffer: "A record that is longer than its buffer is `Damaged`, and spares the \
        rest of the batch. Any other answer passes off part of a chunk, or bypasses a sound tier.",
    writes records::peek: "Pool storage gives each stored payload, which outlives its removal. Otherwise \
        RAM hits fail, or change under their reader.",
    writes concurrency::concurrent_keys: "Calls come concurrently, and must not disturb each other. \
        Otherwise chunks are lost or mixed under load.",
    writes concurrency::contended_key: "A key that several write at once holds one of their records, \
        whole. Otherwise a header is paired with another record's payload.",
    writes concurrency::dropped_calls: "A dropped call keeps its buffers until its I/O has ended, and \
        leaves the backend usable. Otherwise it reads or writes memory that has a new owner.",
    writes recovery::scan: "A scan lists each record that is there throughout exactly once, with its \
        header and length, and never repeats a cursor. Otherwise a restart loses chunks, miscounts \
        the space, or bypasses the tier.",
    writes recovery::reopen: "Flushed puts and removes survive a close and an open, under the same \
        `store_id`. Otherwise a restart finds the tier cold, or finds cleared chunks in it.",
    writes capabilities::segments: "Buffers work inside a registered segment and outside one, \
        before and after it is unregistered. Otherwise I/O fails as the pool grows and shrinks.",
    writes devices::device_buffers: "A payload may lie in a CUDA device's memory, for a put and for a \
        get, and nothing around it is written. Otherwise a GPU's chunks are never hits, or a read \
        overwrites another chunk.",
    writes capabilities::touch: "A touch starts a record's expiry again, and neither fails on an \
        absent key nor makes one. Otherwise the chunks that are used most still expire.",
    writes capabilities::headers: "`headers` gives each key's stored header and length, in order, \
        and an absent key is no error. Otherwise lookups miss stored chunks, or find cleared ones.",
    writes capabilities::wipe: "A wipe keeps every record, also those that are stored meanwhile, and \
        brings none back. Otherwise clearing one tenant damages the chunks of the others.",
    writes capabilities::purge: "A purge removes and counts the records whose keys start as asked, \
        and no others. Otherwise clearing one tenant leaves its chunks, or takes another's.",
    writes capabilities::drops: "Only keys whose records are gone are told as dropped, each once. \
        Otherwise the manager forgets chunks that still take space.",
    writes capabilities::resize: "A resize keeps every record, whether it succeeds or not, and calls \
        go on during and after it. Otherwise `kvrack resize` loses chunks, or stalls the tier.",
    writes lending::borrow: "A borrowed record is the stored one, and stays so whatever is hinted, \
        removed, replaced or closed meanwhile. Otherwise a model attends to bytes that change \
        after their checksum was checked.",
    reads capabilities::metrics: "Each metric has a name of its own in snake case and a finite \
        value, which never falls if the name ends in `_total`. Otherwise the status leaves it out \
        or misleads.",
    reads capabilities::declared_capabilities: "The factory lists every capability that its \
        backends have; in C, `extension` gives each table for a null instance too. Otherwise \
        `kvrack plugin list` hides it.",
    writes concurrency::close_in_flight: "Every call ends, whether it is under way at a close or \
        comes after one, and leaves whole records or none. Otherwise a shutdown hangs, or the next \
        start finds damage.",
    reads recovery::steady_limits: "The limits in `info` never change. The manager reads them once.",
};

pub(crate) const AFTER_CLOSE: &[Check] = checks! {
    reads conduct::buffer_bounds: "A call writes nothing outside its buffers and their padding. \
        Otherwise it overwrites other chunks in the pool, which no checksum guards.",
    writes conduct::put_payloads: "A put only reads its payload. Otherwise it changes a chunk that \
        is being served from RAM, and written to other tiers.",
    reads conduct::returned_buffers: "Nothing touches a buffer once its call has ended, be it by a \
        cancel or a close: a plugin completes a call only after its I/O. Otherwise it overwrites \
        the buffer's next chunk.",
    reads conduct::complete_once: "A plugin completes each call exactly once, also one that was \
        cancelled. The host ignores a second completion, but took the buffers back at the first.",
};
