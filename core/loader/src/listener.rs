//! A plugin's listener as a [`Listener`].
#![allow(unsafe_code)]

use std::{mem, ptr, sync::atomic::AtomicPtr};

use kvrack_abi::{self as abi, Bytes};
use kvrack_backend::{Change, Event, Listener, ListenerFactory, Reason, Result, Settings};
use serde_json::{Map, Value};
use tokio::runtime::Handle;

use crate::{answer, host::HOST, setup, table::ListenerTable, threads};

pub(crate) struct Factory {
    pub(crate) name: String,
    pub(crate) table: ListenerTable,
}

impl ListenerFactory for Factory {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, settings: &Settings) -> Result<Map<String, Value>> {
        let mut out = Bytes::new(b"{}");
        // SAFETY: the arguments are valid, and results are copied before this thread's next call.
        setup::describe_with(&HOST, settings, |settings| unsafe {
            answer::status((self.table.describe)(settings, &raw mut out))?;
            answer::options(out)
        })
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Listener>> {
        threads::outwait_releases();
        let (table, mut raw) = (self.table, ptr::null_mut());
        // SAFETY: the arguments are valid, and the status is copied before this thread's next call.
        setup::open_with(&HOST, settings, |settings| unsafe {
            answer::status((table.open)(settings, &mut raw))
        })?;
        Ok(Box::new(Open { table, raw: AtomicPtr::new(raw) }))
    }
}

struct Open {
    table: ListenerTable,
    /// Atomic only so that it can be sent.
    raw: AtomicPtr<abi::Instance>,
}

impl Listener for Open {
    fn on_event(&mut self, event: &Event) {
        let (change, reason) = match event.change {
            Change::Stored => (abi::CHANGE_STORED, abi::REASON_NONE),
            Change::Hit => (abi::CHANGE_HIT, abi::REASON_NONE),
            Change::Removed(reason) => (abi::CHANGE_REMOVED, code_of(reason)),
            _ => return,
        };
        let (tier, key) = (Bytes::new(event.tier.as_bytes()), *event.key.as_bytes());
        let raw = abi::Event { change, reason, tier, key, len: event.len };
        // SAFETY: the listener is open, and the event outlives the call.
        unsafe { (self.table.on_event)(*self.raw.get_mut(), &raw const raw) }
    }

    fn on_lost(&mut self, count: u64) {
        // SAFETY: the listener is open.
        unsafe { (self.table.on_lost)(*self.raw.get_mut(), count) }
    }
}

impl Drop for Open {
    /// A listener's own thread waits for the release, so that a close can. After a probe or a failed
    /// start this is a runtime's thread, which must not.
    fn drop(&mut self) {
        let (release, raw) = (self.table.release, mem::take(&mut self.raw));
        // SAFETY: the listener is open, and is never used again.
        let release = move || unsafe { release(raw.into_inner()) };
        match Handle::try_current() {
            Ok(_) => threads::release_elsewhere(release),
            Err(_) => release(),
        }
    }
}

fn code_of(reason: Reason) -> u32 {
    match reason {
        Reason::Evicted => abi::REASON_EVICTED,
        Reason::Cleared => abi::REASON_CLEARED,
        Reason::Damaged => abi::REASON_DAMAGED,
        Reason::Missing => abi::REASON_MISSING,
        Reason::WriteFailed => abi::REASON_WRITE_FAILED,
        Reason::Expired => abi::REASON_EXPIRED,
        _ => abi::REASON_NONE,
    }
}
