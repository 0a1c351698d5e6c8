//! The further tables, each offered only by an instance whose backend has a use for it.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Capability, Cursor, Info, KeyFilter, Purged, Segment};

use crate::{
    instance::{Instance, exported},
    lending::LENDING,
    request::bytes,
    setup::{report, retain},
    task::{Threads, catch},
    ticket::locate,
};

static SEGMENTS: abi::Segments = abi::Segments {
    register_segment: Some(register_segment),
    unregister_segment: Some(unregister_segment),
};
static DEVICES: abi::Devices = abi::Devices { takes: Some(takes) };
static EXPIRY: abi::Expiry = abi::Expiry { lifetime_ms: Some(lifetime_ms) };
static PURGE: abi::Purge = abi::Purge { purge: Some(purge) };
static METRICS: abi::Metrics = abi::Metrics { read: Some(read_metrics) };
static DROPS: abi::Drops = abi::Drops { take: Some(take_dropped) };
static RESIZE: abi::Resize = abi::Resize { resize: Some(resize) };
static HEADERS: abi::Headers = abi::Headers { gives: Some(gives_headers) };
static WIPE: abi::Wipe = abi::Wipe { wipe: Some(wipe) };
static STEPS: abi::Steps = abi::Steps { begin: Some(begin), resume: Some(resume) };

pub(crate) unsafe extern "C" fn find(
    instance: *mut abi::Instance,
    name: Bytes,
) -> *const abi::Extension {
    // SAFETY: the instance is null or open, and the name is valid until this returns.
    let (instance, name) = unsafe { (instance.cast::<Instance>().as_ref(), bytes(&name)) };
    let find = || {
        let (export, info) = (exported().ok()?, instance.map(Instance::info));
        let has = |capability, is_in: fn(&Info) -> bool| match &info {
            Some(info) => is_in(info),
            None => export.factory.capabilities().contains(&capability),
        };
        let (table, is_offered) = match str::from_utf8(name.ok()?).ok()? {
            abi::EXTENSION_SEGMENTS => {
                (table(&SEGMENTS), has(Capability::Segments, |it| it.registers_segments))
            }
            abi::EXTENSION_DEVICES => {
                (table(&DEVICES), has(Capability::Devices, |it| it.takes_device_buffers))
            }
            abi::EXTENSION_EXPIRY => {
                (table(&EXPIRY), has(Capability::Expiry, |it| it.expiry.is_some()))
            }
            abi::EXTENSION_DROPS => (table(&DROPS), has(Capability::Drops, |it| it.drops_records)),
            abi::EXTENSION_RESIZE => (table(&RESIZE), has(Capability::Resize, |it| it.resizable)),
            abi::EXTENSION_LENDING => {
                (table(&LENDING), has(Capability::Lending, |it| it.lends_records))
            }
            abi::EXTENSION_HEADERS => {
                (table(&HEADERS), has(Capability::Headers, |it| it.gives_headers))
            }
            // Only a call shows whether a backend has these.
            abi::EXTENSION_PURGE => (table(&PURGE), has(Capability::Purge, |_| true)),
            abi::EXTENSION_METRICS => (table(&METRICS), has(Capability::Metrics, |_| true)),
            abi::EXTENSION_WIPE => (table(&WIPE), has(Capability::Wipe, |_| true)),
            abi::EXTENSION_STEPS => (table(&STEPS), export.threads == Threads::Host),
            _ => return None,
        };
        is_offered.then_some(table)
    };
    catch(find).ok().flatten().unwrap_or(ptr::null())
}

pub(crate) fn table<T>(table: &'static T) -> *const abi::Extension {
    ptr::from_ref(table).cast()
}

unsafe extern "C" fn register_segment(
    instance: *mut abi::Instance,
    whole: *const abi::Span,
) -> Status {
    // SAFETY: the instance is open, and the span is valid until this returns.
    let (instance, whole) = unsafe { (&*instance.cast::<Instance>(), &*whole) };
    report(|| {
        let ((span, location), token) = (locate(whole)?, Arc::new(()));
        let in_use = Arc::downgrade(&token);
        // SAFETY: the host keeps it mapped for as long as a segment is documented to be in a plugin.
        let segment = unsafe { Segment::new(whole.segment, span, location, token, in_use) };
        instance.wait_for(|backend| backend.register(segment))
    })
}

unsafe extern "C" fn unregister_segment(instance: *mut abi::Instance, segment: u64) -> Status {
    // SAFETY: the instance is open.
    let instance = unsafe { &*instance.cast::<Instance>() };
    report(|| instance.wait_for(|backend| backend.unregister(segment)))
}

unsafe extern "C" fn resize(instance: *mut abi::Instance, capacity: u64) -> Status {
    // SAFETY: the instance is open.
    let instance = unsafe { &*instance.cast::<Instance>() };
    report(|| instance.wait_for(|backend| backend.resize(capacity)))
}

unsafe extern "C" fn wipe(instance: *mut abi::Instance) -> Status {
    // SAFETY: the instance is open.
    let instance = unsafe { &*instance.cast::<Instance>() };
    report(|| instance.wait_for(|backend| backend.wipe()))
}

/// An instance that gives none does not offer the table.
extern "C" fn gives_headers(_instance: *mut abi::Instance) -> u32 {
    1
}

extern "C" fn takes(_instance: *mut abi::Instance, location: u32) -> u32 {
    matches!(location, abi::LOCATION_HOST | abi::LOCATION_CUDA).into()
}

unsafe extern "C" fn lifetime_ms(instance: *mut abi::Instance) -> u64 {
    // SAFETY: the instance is open.
    let instance = unsafe { &*instance.cast::<Instance>() };
    let expiry = catch(|| instance.info().expiry).ok().flatten();
    expiry.map_or(0, |time| time.as_millis().clamp(1, u64::MAX.into()) as u64)
}

unsafe extern "C" fn purge(
    instance: *mut abi::Instance,
    mask: u64,
    bits: u64,
    cursor: Bytes,
    out: *mut abi::Purged,
) -> Status {
    // SAFETY: the instance is open, the cursor is valid until this returns, and `out` is ours.
    let (instance, cursor, out) =
        unsafe { (&*instance.cast::<Instance>(), bytes(&cursor), &mut *out) };
    report(|| {
        let (filter, cursor) = (KeyFilter { mask, bits }, Cursor(cursor?.to_vec()));
        let Purged { count, next } = instance.wait_for(|backend| backend.purge(filter, cursor))?;
        let cursor = next.as_ref().map_or(Bytes::EMPTY, |next| Bytes::new(&next.0));
        *out = abi::Purged { count, more: next.is_some().into(), cursor };
        retain(next);
        Ok(())
    })
}

unsafe extern "C" fn read_metrics(
    instance: *mut abi::Instance,
    out: *mut abi::Metric,
    room: usize,
) -> usize {
    // SAFETY: the instance is open.
    let instance = unsafe { &*instance.cast::<Instance>() };
    let metrics = catch(|| instance.ask(|backend| backend.metrics())).unwrap_or_default();
    let raw = |(name, value): &(String, f64)| abi::Metric {
        name: Bytes::new(name.as_bytes()),
        value: *value,
    };
    // SAFETY: the host has that much room.
    let count = unsafe { fill(out, room, metrics.iter().map(raw)) };
    retain(metrics);
    count
}

unsafe extern "C" fn take_dropped(
    instance: *mut abi::Instance,
    out: *mut [u8; 32],
    room: usize,
) -> usize {
    // SAFETY: the instance is open.
    let instance = unsafe { &*instance.cast::<Instance>() };
    let keys = catch(|| instance.ask(|backend| backend.dropped(room))).unwrap_or_default();
    // SAFETY: the host has that much room.
    unsafe { fill(out, room, keys.iter().map(|key| *key.as_bytes())) }
}

/// # Safety
///
/// `out` can be written for `room` values.
unsafe fn fill<T>(out: *mut T, room: usize, values: impl Iterator<Item = T>) -> usize {
    // SAFETY: the caller's promise.
    values.zip(0..room).map(|(value, at)| unsafe { out.add(at).write(value) }).count()
}

unsafe extern "C" fn begin(instance: *mut abi::Instance, waker: abi::Waker) {
    // SAFETY: the instance is open.
    unsafe { &*instance.cast::<Instance>() }.tasks.host_wake.get_or_init(|| waker.wake);
}

unsafe extern "C" fn resume(instance: *mut abi::Instance, call: u64) {
    // SAFETY: the instance is open.
    let instance = unsafe { &*instance.cast::<Instance>() };
    drop(catch(|| instance.tasks.resume(call)));
}
