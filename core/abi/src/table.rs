//! The functions that each side offers the other. Any thread may call them, several at once.

use abi_stable::StableAbi;

use crate::{Answer, Bytes, Description, Info, Request, Status};

/// The name of the [`Entry`] function.
pub const ENTRY_SYMBOL: &str = "kvrack_plugin";

/// Gives the plugin's table, or null if it cannot start. It may be called more than once.
pub type Entry = unsafe extern "C" fn() -> *const Plugin;

/// A host and a plugin work together if they agree on this.
pub const VERSION_MAJOR: u32 = 1;
/// Goes up when a table or a code is published.
pub const VERSION_MINOR: u32 = 2;

/// Something failed.
pub const LOG_ERROR: u32 = 1;
/// Something that the operator should look at.
pub const LOG_WARN: u32 = 2;
/// Something that the operator may want to know.
pub const LOG_INFO: u32 = 3;
/// For finding a fault.
pub const LOG_DEBUG: u32 = 4;
/// Every step.
pub const LOG_TRACE: u32 = 5;

/// The version of the interface. Both tables start with it, in every major version.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Version {
    /// See [`VERSION_MAJOR`].
    pub major: u32,
    /// See [`VERSION_MINOR`].
    pub minor: u32,
}

impl Version {
    /// The version that this crate defines.
    ///
    /// cbindgen:ignore
    pub const CURRENT: Self = Self { major: VERSION_MAJOR, minor: VERSION_MINOR };
}

/// One open backend or listener. Only its plugin knows what is behind the pointer, even a null one.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct Instance {
    _opaque: [u8; 0],
}

/// A further table, whose name says what is in it.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct Extension {
    _opaque: [u8; 0],
}

/// What the host offers.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Host {
    /// The interface that the host was built with.
    pub interface: Version,
    /// Ends a call, and with it the loan of its spans. Call it exactly once for each request,
    /// from any thread, or from within `submit`. It does not wait, nor call the plugin.
    pub complete: unsafe extern "C" fn(call: u64, answer: *const Answer),
    /// Not 0 if a message of this `LOG_*` level would be kept.
    pub log_enabled: unsafe extern "C" fn(level: u32) -> u32,
    /// Writes to the host's log. `source` names the plugin, or a part of it.
    pub log: unsafe extern "C" fn(level: u32, source: Bytes, message: Bytes),
    /// The host's table of this name, or null.
    pub extension: unsafe extern "C" fn(name: Bytes) -> *const Extension,
}

/// What the config says about one tier.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Settings {
    /// The host's table, which the plugin may keep.
    pub host: *const Host,
    /// The tier's name.
    pub tier: Bytes,
    /// The most bytes that the tier may take, or [`NO_CAPACITY`](crate::NO_CAPACITY).
    pub capacity: u64,
    /// How long the host waits for a call, in milliseconds.
    pub timeout_ms: u64,
    /// Not 0 if the host will only read.
    pub read_only: u32,
    /// The folder at which relative paths start. It need not be UTF-8.
    pub base_dir: Bytes,
    /// The tier's options as JSON: an object, or `null`. They may hold secrets.
    /// [`Options`](crate::Options) reads them as typed values.
    pub options: Bytes,
}

/// What a plugin offers. For a backend, only `cancel` and `extension` may be null. A plugin that is
/// only a [`Listener`](crate::Listener) has no function but `extension`.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Plugin {
    /// The interface that the plugin was built with.
    pub interface: Version,
    /// The backend's name, such as `disk`.
    pub name: Bytes,
    /// The plugin's own version, for people to read.
    pub version: Bytes,
    /// Validates settings. It creates nothing, connects to nothing, and must not block.
    pub describe:
        Option<unsafe extern "C" fn(settings: *const Settings, out: *mut Description) -> Status>,
    /// Opens an instance. It may block.
    pub open:
        Option<unsafe extern "C" fn(settings: *const Settings, out: *mut *mut Instance) -> Status>,
    /// Gives limits and notices. It must not block.
    pub info: Option<unsafe extern "C" fn(instance: *mut Instance, out: *mut Info) -> Status>,
    /// Starts a call, which ends with [`Host::complete`]. It may block, unless the instance sets
    /// [`Info::never_blocks`], and so may `cancel`.
    pub submit: Option<unsafe extern "C" fn(instance: *mut Instance, request: *const Request)>,
    /// Says that nobody waits for a call any more. If that has not been completed yet, it still
    /// must be, once nothing touches its spans.
    pub cancel: Option<unsafe extern "C" fn(instance: *mut Instance, call: u64)>,
    /// Frees an instance, closed or not, once `complete` has been entered for each of its calls
    /// and its other functions have returned. It runs on a thread of its own, so it may block, and
    /// join the plugin's threads.
    pub release: Option<unsafe extern "C" fn(instance: *mut Instance)>,
    /// The table of this name, or null. With a null instance it asks whether any instance could
    /// offer it.
    pub extension:
        Option<unsafe extern "C" fn(instance: *mut Instance, name: Bytes) -> *const Extension>,
}

// SAFETY: a table and the names in it never change, and its functions allow any thread.
unsafe impl Send for Plugin {}
// SAFETY: as for `Send`.
unsafe impl Sync for Plugin {}
