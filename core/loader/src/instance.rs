//! An open backend inside a plugin, from `open` to `release`.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    mem, ptr,
    sync::{Arc, atomic::AtomicPtr},
};

use kvrack_abi as abi;
use kvrack_backend::{Info, Result, Segment, Settings};
use kvrack_lock::Mutex;

use crate::{
    answer,
    extension::Extensions,
    setup::{self, with_raw},
    table::Table,
    threads::{self, Caller},
};

/// It is released on drop. Each call in flight shares it.
pub(crate) struct Instance {
    table: Arc<Table>,
    pub(crate) raw: *mut abi::Instance,
    pub(crate) extensions: Extensions,
    /// Those that it has registered, which must stay mapped.
    pub(crate) segments: Mutex<HashMap<u64, Segment>>,
    /// Makes the calls that may block, unless the plugin says that none does.
    caller: Option<Caller>,
}

// SAFETY: the interface lets any thread use an instance.
unsafe impl Send for Instance {}
// SAFETY: and several at once.
unsafe impl Sync for Instance {}

impl Instance {
    /// Blocks for as long as the plugin takes.
    pub(crate) fn open(table: Arc<Table>, settings: &Settings) -> Result<Self> {
        threads::outwait_releases();
        let mut raw = ptr::null_mut();
        // SAFETY: the arguments are valid, and the status is copied before this thread's next call.
        with_raw(settings, |settings| unsafe { answer::status((table.open)(settings, &mut raw)) })?;
        let (extensions, segments) = Default::default();
        let mut instance = Self { table, raw, extensions, segments, caller: None };
        instance.extensions = Extensions::of(instance.table.extension, raw);
        if instance.raw_info()?.never_blocks == 0 {
            instance.caller = Some(Caller::start()?);
        }
        Ok(instance)
    }

    pub(crate) fn caller(&self) -> Option<&Caller> {
        self.caller.as_ref()
    }

    /// Its pointers are valid until this thread next calls the plugin.
    fn raw_info(&self) -> Result<abi::Info> {
        let mut out = setup::DEFAULT_INFO;
        // SAFETY: the arguments are valid, and the status is copied before this thread's next call.
        unsafe { answer::status((self.table.info)(self.raw, &raw mut out)) }?;
        Ok(out)
    }

    pub(crate) fn info(&self) -> Result<Info> {
        // SAFETY: this thread has not called the plugin since.
        let mut info = unsafe { setup::info(&self.raw_info()?) }?;
        info.registers_segments = self.extensions.registers_segments();
        info.takes_device_buffers = self.extensions.takes_cuda;
        info.expiry = self.extensions.expiry;
        info.drops_records = self.extensions.drops_records();
        info.resizable = self.extensions.resizable();
        info.lends_records = self.extensions.lending.is_some();
        Ok(info)
    }

    /// # Safety
    ///
    /// The request's pointers are valid. Its spans and `self` stay so until it is completed.
    pub(crate) unsafe fn submit(&self, request: &abi::Request) {
        // SAFETY: the caller's promise.
        unsafe { (self.table.submit)(self.raw, request) }
    }

    pub(crate) fn resume(self: &Arc<Self>, call: u64) {
        self.tell(self.extensions.resume, call);
    }

    pub(crate) fn cancel(self: &Arc<Self>, call: u64) {
        self.tell(self.table.cancel, call);
    }

    fn tell(
        self: &Arc<Self>,
        function: Option<unsafe extern "C" fn(*mut abi::Instance, u64)>,
        call: u64,
    ) {
        let Some(function) = function else { return };
        // SAFETY: the instance is open, and a call that has been completed is ignored.
        let tell = move |instance: &Self| unsafe { function(instance.raw, call) };
        match self.caller() {
            None => tell(self),
            Some(caller) => {
                let instance = self.clone();
                caller.run(move || tell(&instance));
            }
        }
    }
}

impl Drop for Instance {
    /// This thread may be the runtime's, or inside the plugin, whose `release` may well join it.
    fn drop(&mut self) {
        let (release, raw) = (self.table.release, AtomicPtr::new(self.raw));
        let segments = mem::take(self.segments.get_mut());
        threads::release_elsewhere(move || {
            // SAFETY: no call is in flight, or it would share this.
            unsafe { release(raw.into_inner()) };
            drop(segments);
        });
    }
}
