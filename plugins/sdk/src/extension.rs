//! The further tables, each offered only by an instance whose backend has a use for it.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Cursor, KeyFilter, Purged, Segment};

use crate::{
    export::report, instance::Instance, request::bytes, setup::retain, task::catch, ticket::locate,
};

static SEGMENTS: abi::Segments = abi::Segments {
    register_segment: Some(register_segment),
    unregister_segment: Some(unregister_segment),
};
static DEVICES: abi::Devices = abi::Devices { takes: Some(takes) };
static EXPIRY: abi::Expiry = abi::Expiry { lifetime_ms: Some(lifetime_ms) };
static PURGE: abi::Purge = abi::Purge { purge: Some(purge) };

pub(crate) unsafe extern "C" fn find(
    instance: *mut abi::Instance,
    name: Bytes,
) -> *const abi::Extension {
    // SAFETY: the instance is null or open, and the name is valid until this returns.
    let (instance, name) = unsafe { (instance.cast::<Instance>().as_ref(), bytes(&name)) };
    let find = || {
        let info = instance?.info();
        match str::from_utf8(name.ok()?).ok()? {
            abi::EXTENSION_SEGMENTS if info.registers_segments => Some(table(&SEGMENTS)),
            abi::EXTENSION_DEVICES if info.takes_device_buffers => Some(table(&DEVICES)),
            abi::EXTENSION_EXPIRY if info.expiry.is_some() => Some(table(&EXPIRY)),
            // Only calling it shows whether the backend has one.
            abi::EXTENSION_PURGE => Some(table(&PURGE)),
            _ => None,
        }
    };
    catch(find).ok().flatten().unwrap_or(ptr::null())
}

fn table<T>(table: &'static T) -> *const abi::Extension {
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
