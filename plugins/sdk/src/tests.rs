//! A plugin under a host of a later version, which has tables and codes that this SDK lacks.
#![allow(unsafe_code)]

use std::{ptr, sync::Condvar};

use kvrack_abi::{self as abi, Bytes};
use kvrack_backend::{Change, Event, Listener, ListenerFactory, Reason, Result, Settings};
use kvrack_lock::Mutex;
use serde_json::{Map, Value};

use crate::{export, listener, task::Threads};

const LATER: u32 = 99;

static HOST: abi::Host = abi::Host {
    interface: abi::Version { major: abi::VERSION_MAJOR, minor: LATER },
    complete,
    log_enabled,
    log,
    extension,
};

const SETTINGS: abi::Settings = abi::Settings {
    host: &raw const HOST,
    tier: Bytes::new(b"tier"),
    capacity: abi::NO_CAPACITY,
    timeout_ms: 1000,
    read_only: 0,
    base_dir: Bytes::new(b"."),
    options: Bytes::new(b"null"),
};

static COMPLETED: (Mutex<Option<u32>>, Condvar) = (Mutex::new(None), Condvar::new());
static HEARD: Mutex<Vec<Change>> = Mutex::new(Vec::new());

unsafe extern "C" fn complete(_call: u64, answer: *const abi::Answer) {
    // SAFETY: the answer is valid until this returns.
    *COMPLETED.0.lock() = Some(unsafe { (*answer).status.code });
    COMPLETED.1.notify_one();
}

extern "C" fn log_enabled(_level: u32) -> u32 {
    0
}

extern "C" fn log(_level: u32, _source: Bytes, _message: Bytes) {}

extern "C" fn extension(_name: Bytes) -> *const abi::Extension {
    ptr::null()
}

#[test]
fn a_backend_refuses_a_later_table_operation_or_location_and_goes_on() {
    let table = export::entry(|| Box::new(kvrack_cpu::CpuFactory), "1", Threads::Plugin);
    let (mut instance, mut byte) = (ptr::null_mut(), 7);
    // SAFETY: the instance is open until its release, and each call ends before its byte does.
    unsafe {
        let table = *table;
        assert_eq!(table.open.unwrap()(&SETTINGS, &raw mut instance).code, abi::STATUS_OK);
        assert!(table.extension.unwrap()(instance, Bytes::new(b"kvrack.later.1")).is_null());
        for (call, op, location, expected) in [
            (1, LATER, abi::LOCATION_HOST, abi::STATUS_UNSUPPORTED),
            (2, abi::OP_PUT, LATER, abi::STATUS_UNSUPPORTED),
            (3, abi::OP_PUT, abi::LOCATION_HOST, abi::STATUS_OK),
        ] {
            let data = &raw mut byte;
            let payload = abi::Span { data, len: 1, padded_len: 1, location, ..abi::Span::NONE };
            let items = &abi::Item { key: [1; 32], header: Bytes::EMPTY, payload };
            let request = abi::Request { call, op, items, item_count: 1, cursor: Bytes::EMPTY };
            table.submit.unwrap()(instance, &raw const request);
            let code = COMPLETED.1.wait_while(COMPLETED.0.lock(), |code| code.is_none());
            assert_eq!(code.unwrap().take(), Some(expected), "call {call}");
        }
        table.release.unwrap()(instance);
    }
}

struct Ear;

impl Listener for Ear {
    fn on_event(&mut self, event: &Event) {
        HEARD.lock().push(event.change);
    }
}

impl ListenerFactory for Ear {
    fn name(&self) -> &str {
        "ear"
    }

    fn describe(&self, settings: &Settings) -> Result<Map<String, Value>> {
        settings.options()?.finish()
    }

    fn open(&self, _: &Settings) -> Result<Box<dyn Listener>> {
        Ok(Box::new(Self))
    }
}

#[test]
fn a_listener_passes_over_a_later_change_and_takes_a_later_reason() {
    let (plugin, mut ear) = (listener::entry(|| Box::new(Ear), "1"), ptr::null_mut());
    let name = Bytes::new(abi::EXTENSION_LISTENER.as_bytes());
    // SAFETY: the name is that of this table, and the listener is open until its release.
    unsafe {
        let table = *(*plugin).extension.unwrap()(ptr::null_mut(), name).cast::<abi::Listener>();
        assert_eq!(table.open.unwrap()(&SETTINGS, &raw mut ear).code, abi::STATUS_OK);
        for change in [LATER, abi::CHANGE_REMOVED] {
            let event =
                abi::Event { change, reason: LATER, tier: Bytes::EMPTY, key: [1; 32], len: 1 };
            table.on_event.unwrap()(ear, &raw const event);
        }
        table.release.unwrap()(ear);
    }
    assert_eq!(*HEARD.lock(), [Change::Removed(Reason::Other)]);
}
