//! Reads the host's settings, and writes what the functions that answer at once give back.
#![allow(unsafe_code)]

use std::{any::Any, cell::Cell, ffi::OsStr, os::unix::ffi::OsStrExt, time::Duration};

use kvrack_abi::{self as abi, Bytes, Host, Status};
use kvrack_backend::{Description, Error, ErrorKind, Info, Result, Settings, Storage};
use serde_json::{Map, Value};

use crate::{answer, log, request::bytes, task::catch};

thread_local! {
    /// Owns what this thread's last result points to, as the host reads it after the return.
    static RETURNED: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

/// Keeps `owner` until this thread next returns something. Its heap memory does not move.
pub(crate) fn retain(owner: impl Any) {
    let mut owner: Option<Box<dyn Any>> = Some(Box::new(owner));
    if RETURNED.try_with(|returned| returned.set(owner.take())).is_err() {
        // The thread is ending, and the host still reads the result.
        std::mem::forget(owner);
    }
}

/// Copies the settings, and sends the log to their host from now on.
///
/// # Safety
///
/// Every pointer in `raw` is valid, and that of the host's table stays so.
pub(crate) unsafe fn settings(raw: &abi::Settings) -> Result<(&'static Host, Settings)> {
    // SAFETY: the caller's promise.
    let (host, tier, base_dir, options) =
        unsafe { (&*raw.host, bytes(&raw.tier)?, bytes(&raw.base_dir)?, bytes(&raw.options)?) };
    log::forward_to(host);
    let options = serde_json::from_slice(options)
        .map_err(|error| Error::config(format!("options: cannot be read as JSON: {error}")))?;
    let capacity = (raw.capacity != abi::NO_CAPACITY).then_some(raw.capacity);
    let mut settings = Settings::new(String::from_utf8_lossy(tier), capacity, options);
    (settings.timeout, settings.read_only) =
        (Duration::from_millis(raw.timeout_ms), raw.read_only != 0);
    settings.base_dir = OsStr::from_bytes(base_dir).into();
    Ok((host, settings))
}

/// A plugin's table, with no function in it yet.
pub(crate) fn bare_table(name: &'static str, version: &'static str) -> abi::Plugin {
    abi::Plugin {
        interface: abi::Version::CURRENT,
        name: Bytes::new(name.as_bytes()),
        version: Bytes::new(version.as_bytes()),
        describe: None,
        open: None,
        info: None,
        submit: None,
        cancel: None,
        release: None,
        extension: None,
    }
}

pub(crate) fn options(options: Map<String, Value>) -> Bytes {
    let text = Value::from(options).to_string();
    let raw = Bytes::new(text.as_bytes());
    retain(text);
    raw
}

pub(crate) fn description(description: Description) -> Result<abi::Description> {
    Ok(abi::Description {
        storage: storage(description.storage)?,
        default_capacity: description.default_capacity.unwrap_or(abi::NO_CAPACITY),
        options: options(description.options),
    })
}

pub(crate) fn info(info: Info) -> Result<abi::Info> {
    let text = |text: &String| Bytes::new(text.as_bytes());
    let notices: Vec<Bytes> = info.notices.iter().map(text).collect();
    let raw = abi::Info {
        storage: storage(info.storage)?,
        alignment: info.alignment,
        max_batch: info.max_batch,
        max_payload: info.max_payload,
        block: info.footprint.block,
        per_block: info.footprint.per_block,
        per_record: info.footprint.per_record,
        fixed: info.footprint.fixed,
        store_id: info.store_id.as_ref().map_or(Bytes::EMPTY, text),
        notices: notices.as_ptr(),
        notice_count: notices.len(),
        lost_records: info.lost_records,
        // A call either goes to the plugin's own threads, or was exported as never blocking.
        never_blocks: 1,
    };
    retain((info, notices));
    Ok(raw)
}

fn storage(storage: Storage) -> Result<u32> {
    match storage {
        // Buffers are only lent to a plugin, so what it keeps are copies outside the pool.
        Storage::Pool | Storage::Memory => Ok(abi::STORAGE_MEMORY),
        Storage::Persistent => Ok(abi::STORAGE_PERSISTENT),
        Storage::Shared => Ok(abi::STORAGE_SHARED),
        other => {
            Err(Error::new(ErrorKind::Unsupported, format!("a plugin cannot be {other:?} storage")))
        }
    }
}

/// Runs `work`, and gives its error or its panic as a status.
pub(crate) fn report(work: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = catch(work).flatten() else { return Status::OK };
    let status = answer::status(&error);
    retain(error);
    status
}
