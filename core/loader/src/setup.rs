//! Writes a tier's settings for a plugin, and reads what the plugin says of itself.
#![allow(unsafe_code)]

use std::{cell::RefCell, os::unix::ffi::OsStrExt, ptr};

use kvrack_abi::{self as abi, Bytes};
use kvrack_backend::{
    ALIGNMENT, Description, Footprint, Info, MAX_PAYLOAD, Result, Settings, Storage,
};
use serde_json::{Map, Value};

use crate::{
    answer::{self, wrong},
    options::{self, Purpose, Reader},
    table::{Table, incompatible},
};

const MAX_NOTICES: usize = 1 << 16;

/// What `info` gets to fill in.
pub(crate) const DEFAULT_INFO: abi::Info = abi::Info {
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

pub(crate) fn describe(
    host: &'static abi::Host,
    table: &Table,
    settings: &Settings,
) -> Result<Description> {
    let mut out = abi::Description {
        storage: abi::STORAGE_MEMORY,
        default_capacity: abi::NO_CAPACITY,
        options: Bytes::new(b"{}"),
    };
    // SAFETY: the arguments are valid, and results are copied before this thread's next call.
    let options = describe_with(host, settings, |settings| unsafe {
        answer::status((table.describe)(settings, &raw mut out))?;
        answer::options(out.options)
    })?;
    let mut description = Description::new(storage(out.storage)?, options);
    description.default_capacity = Some(out.default_capacity).filter(|&c| c != abi::NO_CAPACITY);
    Ok(description)
}

/// Runs a plugin's `describe` in `call`, and gives the options to show.
pub(crate) fn describe_with(
    host: &'static abi::Host,
    settings: &Settings,
    call: impl FnOnce(&abi::Settings) -> Result<Map<String, Value>>,
) -> Result<Map<String, Value>> {
    let reader = RefCell::new(Reader::new(settings, Purpose::Describe));
    let own = with_raw(host, settings, &reader, call)?;
    reader.into_inner().shown(own)
}

/// Runs a plugin's `open` in `call`.
pub(crate) fn open_with(
    host: &'static abi::Host,
    settings: &Settings,
    call: impl FnOnce(&abi::Settings) -> Result<()>,
) -> Result<()> {
    with_raw(host, settings, &RefCell::new(Reader::new(settings, Purpose::Open)), call)
}

fn with_raw<T>(
    host: &'static abi::Host,
    settings: &Settings,
    reader: &RefCell<Reader<'_>>,
    call: impl FnOnce(&abi::Settings) -> T,
) -> T {
    let options = settings.options.to_string();
    let raw = abi::Settings {
        host,
        tier: Bytes::new(settings.tier.as_bytes()),
        capacity: settings.capacity.map_or(abi::NO_CAPACITY, |c| c.min(abi::NO_CAPACITY - 1)),
        timeout_ms: settings.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        read_only: settings.read_only.into(),
        base_dir: Bytes::new(settings.base_dir.as_os_str().as_bytes()),
        options: Bytes::new(options.as_bytes()),
    };
    options::offer(&raw, reader, || call(&raw))
}

/// # Safety
///
/// As for the functions of [`answer`].
pub(crate) unsafe fn info(raw: &abi::Info) -> Result<Info> {
    // SAFETY: the caller's promise.
    let (store_id, notices) = unsafe {
        let notices = abi::view(raw.notices, raw.notice_count, MAX_NOTICES)
            .ok_or_else(|| wrong("gave a bad pointer for its notices, or too many"))?;
        let notices = notices.iter().map(|&notice| answer::text(notice, "notice"));
        (answer::text(raw.store_id, "store id")?, notices.collect::<Result<_>>()?)
    };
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
    info.store_id = Some(store_id).filter(|id| !id.is_empty());
    info.notices = notices;
    info.lost_records = raw.lost_records;
    Ok(info)
}

fn storage(code: u32) -> Result<Storage> {
    match code {
        abi::STORAGE_MEMORY => Ok(Storage::Memory),
        abi::STORAGE_PERSISTENT => Ok(Storage::Persistent),
        abi::STORAGE_SHARED => Ok(Storage::Shared),
        _ => Err(incompatible(format!(
            "the plugin reported the unknown kind of storage {code}; upgrade kvrack, or report \
             this to its author"
        ))),
    }
}
