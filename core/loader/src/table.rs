//! A plugin's table, once it is known to be of this interface and whole.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use kvrack_abi::{self as abi, Bytes, Status, layout};
use kvrack_backend::{Capability, Error, ErrorKind, Result};

use crate::{answer, extension, library::Symbols};

/// What a plugin says of itself, and all that it offers.
#[derive(Debug)]
pub(crate) struct Offer {
    pub(crate) interface: abi::Version,
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) capabilities: Vec<Capability>,
    pub(crate) backend: Option<Arc<Table>>,
    pub(crate) listener: Option<ListenerTable>,
}

/// A backend's functions, as in [`abi::Plugin`].
#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) describe:
        unsafe extern "C" fn(*const abi::Settings, *mut abi::Description) -> Status,
    pub(crate) open: unsafe extern "C" fn(*const abi::Settings, *mut *mut abi::Instance) -> Status,
    pub(crate) info: unsafe extern "C" fn(*mut abi::Instance, *mut abi::Info) -> Status,
    pub(crate) submit: unsafe extern "C" fn(*mut abi::Instance, *const abi::Request),
    pub(crate) cancel: Option<unsafe extern "C" fn(*mut abi::Instance, u64)>,
    pub(crate) release: unsafe extern "C" fn(*mut abi::Instance),
    pub(crate) extension: Option<extension::Find>,
}

impl Offer {
    /// Checks the version, then the layout, and only then reads the rest.
    pub(crate) fn read(symbols: &Symbols) -> Result<Self> {
        // SAFETY: it takes no arguments, in every version.
        let raw = unsafe { (symbols.entry)() };
        if raw.is_null() || !raw.is_aligned() {
            return Err(incompatible("failed to start, and gave no table; ask its author why"));
        }
        // SAFETY: the table of every version starts with this.
        check_version(unsafe { raw.cast::<abi::Version>().read() })?;
        // SAFETY: the function is the library's, which is never unloaded.
        if let Some(Err(details)) = symbols.layout.map(|theirs| unsafe { layout::check(theirs) }) {
            tracing::debug!("a plugin's layout differs: {details}");
            return Err(incompatible(
                "built with tables of another layout than its interface version has; rebuild it \
                 with a released, unchanged kvrack-sdk",
            ));
        }
        // SAFETY: it is a table of this major version, which lives as long as the process.
        let raw = unsafe { &*raw };
        // SAFETY: so do the texts in it.
        let text = |raw| unsafe { answer::text(raw, "name") }.ok();
        let name = required(text(raw.name).filter(|name| !name.is_empty()), "name")?;
        // SAFETY: the name is that of this table.
        let listener =
            unsafe { extension::find(raw.extension, ptr::null_mut(), abi::EXTENSION_LISTENER) };
        let listener = listener.map(ListenerTable::read).transpose()?;
        if raw.open.is_none() && listener.is_none() && raw.interface.minor > abi::VERSION_MINOR {
            return Err(incompatible(
                "is neither a backend nor a listener, but of a later kind; upgrade kvrack",
            ));
        }
        let is_backend = raw.open.is_some() || listener.is_none();
        Ok(Self {
            interface: raw.interface,
            name,
            version: required(text(raw.version), "version")?,
            capabilities: extension::capabilities(raw.extension),
            backend: is_backend.then(|| Table::read(raw).map(Arc::new)).transpose()?,
            listener,
        })
    }
}

impl Table {
    fn read(raw: &abi::Plugin) -> Result<Self> {
        Ok(Self {
            describe: required(raw.describe, "describe")?,
            open: required(raw.open, "open")?,
            info: required(raw.info, "info")?,
            submit: required(raw.submit, "submit")?,
            cancel: raw.cancel,
            release: required(raw.release, "release")?,
            extension: raw.extension,
        })
    }
}

/// The functions of [`abi::Listener`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct ListenerTable {
    pub(crate) describe: unsafe extern "C" fn(*const abi::Settings, *mut Bytes) -> Status,
    pub(crate) open: unsafe extern "C" fn(*const abi::Settings, *mut *mut abi::Instance) -> Status,
    pub(crate) on_event: unsafe extern "C" fn(*mut abi::Instance, *const abi::Event),
    pub(crate) on_lost: unsafe extern "C" fn(*mut abi::Instance, u64),
    pub(crate) release: unsafe extern "C" fn(*mut abi::Instance),
}

impl ListenerTable {
    fn read(raw: abi::Listener) -> Result<Self> {
        Ok(Self {
            describe: required(raw.describe, "describe")?,
            open: required(raw.open, "open")?,
            on_event: required(raw.on_event, "on_event")?,
            on_lost: required(raw.on_lost, "on_lost")?,
            release: required(raw.release, "release")?,
        })
    }
}

/// Any minor version will do, since one only adds tables and codes.
fn check_version(abi::Version { major, minor }: abi::Version) -> Result<()> {
    let ours = abi::VERSION_MAJOR;
    if major == ours {
        return Ok(());
    }
    let or_upgrade = if major > ours { ", or upgrade kvrack" } else { "" };
    Err(incompatible(format!(
        "built for plugin interface {major}.{minor}, and this kvrack has {ours}.{}; use a build of \
         the plugin for interface {ours}{or_upgrade}",
        abi::VERSION_MINOR
    )))
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| {
        incompatible(format!("its table has no `{name}`; report this to its author"))
    })
}

pub(crate) fn incompatible(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Incompatible, message)
}
