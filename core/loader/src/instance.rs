//! Safe calls of the plugin's functions that answer at once, and the instance that `open` makes.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    mem,
    os::unix::ffi::OsStrExt,
    ptr,
    sync::{Arc, atomic::AtomicPtr},
};

use kvrack_abi::{self as abi, Bytes};
use kvrack_backend::{
    ALIGNMENT, Description, Footprint, Info, MAX_PAYLOAD, Result, Segment, Settings, Storage,
};
use kvrack_lock::Mutex;

use crate::{
    answer::{self, wrong},
    extension::Extensions,
    host::HOST,
    table::Table,
    threads::{self, Caller},
};

const MAX_NOTICES: usize = 1 << 16;

pub(crate) fn describe(table: &Table, settings: &Settings) -> Result<Description> {
    let mut out = abi::Description {
        storage: abi::STORAGE_MEMORY,
        default_capacity: abi::NO_CAPACITY,
        options: Bytes::new(b"{}"),
    };
    // SAFETY: the arguments are valid, and results are copied before this thread's next call.
    let options = with_raw(settings, |settings| unsafe {
        answer::status((table.describe)(settings, &raw mut out))?;
        answer::options(out.options)
    })?;
    let mut description = Description::new(storage(out.storage)?, options);
    description.default_capacity = Some(out.default_capacity).filter(|&c| c != abi::NO_CAPACITY);
    Ok(description)
}

/// An open backend inside a plugin, which is released on drop. Each call in flight shares it.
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
        let mut out = abi::Info {
            storage: abi::STORAGE_MEMORY,
            alignment: 1,
            max_batch: 1024,
            max_payload: 1 << 30,
            block: 1,
            per_block: 0,
            per_record: 0,
            fixed: 0,
            store_id: Bytes::EMPTY,
            notices: ptr::null(),
            notice_count: 0,
            lost_records: 0,
            never_blocks: 0,
        };
        // SAFETY: the arguments are valid, and the status is copied before this thread's next call.
        unsafe { answer::status((self.table.info)(self.raw, &raw mut out)) }?;
        Ok(out)
    }

    pub(crate) fn info(&self) -> Result<Info> {
        let out = self.raw_info()?;
        // SAFETY: the results are copied before this thread's next call.
        let (store_id, notices) = unsafe {
            let notices = abi::view(out.notices, out.notice_count, MAX_NOTICES)
                .ok_or_else(|| wrong("gave a bad pointer for its notices, or too many"))?;
            let notices = notices.iter().map(|&notice| answer::text(notice, "notice"));
            (answer::text(out.store_id, "store id")?, notices.collect::<Result<_>>()?)
        };
        let mut info = limits(&out)?;
        info.store_id = Some(store_id).filter(|id| !id.is_empty());
        info.notices = notices;
        info.lost_records = out.lost_records;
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

pub(crate) fn with_raw<T>(settings: &Settings, call: impl FnOnce(&abi::Settings) -> T) -> T {
    let options = settings.options.to_string();
    call(&abi::Settings {
        host: &raw const HOST,
        tier: Bytes::new(settings.tier.as_bytes()),
        capacity: settings.capacity.map_or(abi::NO_CAPACITY, |c| c.min(abi::NO_CAPACITY - 1)),
        timeout_ms: settings.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        read_only: settings.read_only.into(),
        base_dir: Bytes::new(settings.base_dir.as_os_str().as_bytes()),
        options: Bytes::new(options.as_bytes()),
    })
}

fn limits(raw: &abi::Info) -> Result<Info> {
    let abi::Info {
        alignment, max_batch, max_payload, block, per_block, per_record, fixed, ..
    } = *raw;
    if !alignment.is_power_of_two() || alignment > ALIGNMENT {
        let rule = format!("a power of two up to {ALIGNMENT}");
        return Err(wrong(format_args!("asked for an alignment of {alignment}, not {rule}")));
    }
    if max_batch == 0 || max_payload == 0 {
        return Err(wrong("gave 0 as its max_batch or its max_payload"));
    }
    let mut info = Info::new(storage(raw.storage)?);
    info.alignment = alignment;
    info.max_batch = max_batch;
    info.max_payload = max_payload.min(MAX_PAYLOAD);
    info.footprint = Footprint { block: block.max(1), per_block, per_record, fixed };
    Ok(info)
}

fn storage(code: u32) -> Result<Storage> {
    match code {
        abi::STORAGE_MEMORY => Ok(Storage::Memory),
        abi::STORAGE_PERSISTENT => Ok(Storage::Persistent),
        abi::STORAGE_SHARED => Ok(Storage::Shared),
        _ => Err(wrong(format_args!("reported the unknown kind of storage {code}"))),
    }
}
