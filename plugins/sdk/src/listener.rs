//! The tables of a plugin that is a listener. No function here lets a panic out.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Change, Error, Event, Key, Listener, ListenerFactory, Reason, Result};

use crate::{
    extension::table,
    request::bytes,
    setup::{self, report},
    task::catch,
};

/// Boxed once more, for a thin pointer.
type Open = Box<dyn Listener>;

static EXPORT: OnceLock<(&dyn ListenerFactory, abi::Plugin)> = OnceLock::new();

static LISTENER: abi::Listener = abi::Listener {
    describe: Some(describe),
    open: Some(open),
    on_event: Some(on_event),
    on_lost: Some(on_lost),
    release: Some(release),
};

/// The table of the factory that `make` gives, or null if that panics.
pub fn entry(make: fn() -> Box<dyn ListenerFactory>, version: &'static str) -> *const abi::Plugin {
    let export = || {
        let factory: &dyn ListenerFactory = Box::leak(make());
        (
            factory,
            abi::Plugin { extension: Some(find), ..setup::bare_table(factory.name(), version) },
        )
    };
    catch(|| &raw const EXPORT.get_or_init(export).1).unwrap_or(ptr::null())
}

fn factory() -> Result<&'static dyn ListenerFactory> {
    let export = EXPORT.get().map(|(factory, _)| *factory);
    export.ok_or_else(|| Error::input("the plugin's entry function has not been called"))
}

unsafe extern "C" fn find(_: *mut abi::Instance, name: Bytes) -> *const abi::Extension {
    // SAFETY: the name is valid until this returns.
    let is_asked = unsafe { bytes(&name) } == Ok(abi::EXTENSION_LISTENER.as_bytes());
    if is_asked { table(&LISTENER) } else { ptr::null() }
}

unsafe extern "C" fn describe(settings: *const abi::Settings, out: *mut Bytes) -> Status {
    report(|| {
        // SAFETY: the host passes valid settings, and a text that nothing else touches.
        let ((_, settings), out) = unsafe { (setup::settings(&*settings)?, &mut *out) };
        *out = setup::options(factory()?.describe(&settings)?);
        Ok(())
    })
}

unsafe extern "C" fn open(settings: *const abi::Settings, out: *mut *mut abi::Instance) -> Status {
    report(|| {
        // SAFETY: the host passes valid settings, and a pointer that nothing else touches.
        let ((_, settings), out) = unsafe { (setup::settings(&*settings)?, &mut *out) };
        *out = Box::into_raw(Box::<Open>::new(factory()?.open(&settings)?)).cast();
        Ok(())
    })
}

unsafe extern "C" fn on_event(listener: *mut abi::Instance, event: *const abi::Event) {
    // SAFETY: the listener came from `open` and gets one call at a time, and the event is valid.
    let (listener, raw, tier) =
        unsafe { (&mut *listener.cast::<Open>(), &*event, bytes(&(*event).tier)) };
    let change = match raw.change {
        abi::CHANGE_STORED => Change::Stored,
        abi::CHANGE_HIT => Change::Hit,
        abi::CHANGE_REMOVED => Change::Removed(reason_of(raw.reason)),
        _ => return,
    };
    let tier = String::from_utf8_lossy(tier.unwrap_or_default()).into();
    guard(|| listener.on_event(&Event::new(change, tier, Key::new(raw.key), raw.len)));
}

unsafe extern "C" fn on_lost(listener: *mut abi::Instance, count: u64) {
    // SAFETY: the listener came from `open`, and gets one call at a time.
    guard(|| unsafe { &mut *listener.cast::<Open>() }.on_lost(count));
}

unsafe extern "C" fn release(listener: *mut abi::Instance) {
    // SAFETY: it came from `Box::into_raw` in `open`, and the host never uses it again.
    guard(|| drop(unsafe { Box::from_raw(listener.cast::<Open>()) }));
}

/// A panic costs the listener only the event that it was given. Since every event may cause one,
/// ever fewer are logged.
fn guard(call: impl FnOnce()) {
    static PANICS: AtomicU64 = AtomicU64::new(0);
    let Err(error) = catch(call) else { return };
    let panics = PANICS.fetch_add(1, Relaxed) + 1;
    if panics.is_power_of_two() {
        let name = EXPORT.get().and_then(|(factory, _)| catch(|| factory.name()).ok());
        tracing::error!(panics, "listener {:?}: {error}", name.unwrap_or_default());
    }
}

fn reason_of(code: u32) -> Reason {
    match code {
        abi::REASON_EVICTED => Reason::Evicted,
        abi::REASON_CLEARED => Reason::Cleared,
        abi::REASON_DAMAGED => Reason::Damaged,
        abi::REASON_MISSING => Reason::Missing,
        abi::REASON_WRITE_FAILED => Reason::WriteFailed,
        abi::REASON_EXPIRED => Reason::Expired,
        _ => Reason::Other,
    }
}
