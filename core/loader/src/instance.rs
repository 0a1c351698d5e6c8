//! An open backend inside a plugin, from `open` to `release`.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    mem, ptr,
    sync::{Arc, atomic::AtomicPtr},
};

use kvrack_abi::{self as abi, Bytes};
use kvrack_backend::{Cursor, Info, Key, KeyFilter, Purged, Result, Segment, Settings};
use kvrack_lock::Mutex;

use crate::{
    answer,
    extension::{Extensions, offered},
    setup, span,
    table::Table,
    threads::{self, Caller},
};

const MAX_METRICS: usize = 256;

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
    pub(crate) fn open(
        table: Arc<Table>,
        settings: &Settings,
        host: &'static abi::Host,
        waker: abi::Waker,
    ) -> Result<Self> {
        threads::outwait_releases();
        let mut raw = ptr::null_mut();
        // SAFETY: the arguments are valid, and the status is copied before this thread's next call.
        setup::open_with(host, settings, |settings| unsafe {
            answer::status((table.open)(settings, &mut raw))
        })?;
        let (extensions, segments) = Default::default();
        let mut instance = Self { table, raw, extensions, segments, caller: None };
        instance.extensions = Extensions::of(instance.table.extension, raw, waker);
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
        info.registers_segments = self.extensions.segments.is_some();
        info.takes_device_buffers = self.extensions.takes_cuda;
        info.expiry = self.extensions.expiry;
        info.drops_records = self.extensions.drops.is_some_and(|table| table.take.is_some());
        info.resizable = self.extensions.resize.is_some_and(|table| table.resize.is_some());
        info.lends_records = self.extensions.lending.is_some();
        info.gives_headers = self.extensions.gives_headers;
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

    pub(crate) fn metrics(&self) -> Vec<(String, f64)> {
        let Some(read) = self.extensions.metrics.and_then(|it| it.read) else { return Vec::new() };
        let mut out = [abi::Metric { name: Bytes::EMPTY, value: 0.0 }; MAX_METRICS];
        // SAFETY: the instance is open, and the names are copied before this thread's next call.
        unsafe {
            let count = read(self.raw, out.as_mut_ptr(), out.len());
            let each = out.iter().take(count);
            each.filter_map(|it| Some((answer::text(it.name, "name").ok()?, it.value))).collect()
        }
    }

    pub(crate) fn dropped(&self, at_most: usize) -> Vec<Key> {
        let Some(take) = self.extensions.drops.and_then(|it| it.take) else { return Vec::new() };
        let mut out = vec![[0; 32]; at_most.min(1 << 16)];
        // SAFETY: the instance is open, and there is that much room.
        let count = unsafe { take(self.raw, out.as_mut_ptr(), out.len()) };
        out.into_iter().take(count).map(Key::new).collect()
    }

    /// Blocks.
    pub(crate) fn purge(&self, filter: KeyFilter, cursor: &Cursor) -> Result<Purged> {
        let purge = offered(self.extensions.purge.and_then(|it| it.purge), abi::EXTENSION_PURGE)?;
        let mut out = abi::Purged { count: 0, more: 0, cursor: Bytes::EMPTY };
        let cursor = Bytes::new(&cursor.0);
        // SAFETY: the instance is open, and the results are copied before this thread's next call.
        unsafe {
            answer::status(purge(self.raw, filter.mask, filter.bits, cursor, &raw mut out))?;
            Ok(Purged { count: out.count, next: answer::cursor(out.cursor, out.more != 0)? })
        }
    }

    /// Blocks.
    pub(crate) fn resize(&self, capacity: u64) -> Result<()> {
        let resize =
            offered(self.extensions.resize.and_then(|it| it.resize), abi::EXTENSION_RESIZE)?;
        // SAFETY: the instance is open.
        unsafe { answer::status(resize(self.raw, capacity)) }
    }

    /// Blocks. A plugin without the table has nothing to do, as a backend has by default.
    pub(crate) fn wipe(&self) -> Result<()> {
        let Some(wipe) = self.extensions.wipe.and_then(|it| it.wipe) else { return Ok(()) };
        // SAFETY: the instance is open.
        unsafe { answer::status(wipe(self.raw)) }
    }

    /// Blocks.
    pub(crate) fn register(&self, segment: Segment) -> Result<()> {
        let table = self.extensions.segments;
        let Some(register) = table.and_then(|it| it.register_segment) else { return Ok(()) };
        let whole = span::of_segment(&segment);
        // SAFETY: the instance is open, and keeps the segment mapped from here on.
        unsafe { answer::status(register(self.raw, &raw const whole)) }?;
        self.segments.lock().insert(segment.id(), segment);
        Ok(())
    }

    /// Blocks. After a failure the segment stays mapped, since the plugin may still have it.
    pub(crate) fn unregister(&self, segment: u64) -> Result<()> {
        let table = self.extensions.segments;
        let Some(unregister) = table.and_then(|it| it.unregister_segment) else { return Ok(()) };
        // SAFETY: the instance is open.
        unsafe { answer::status(unregister(self.raw, segment)) }?;
        self.segments.lock().remove(&segment);
        Ok(())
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
