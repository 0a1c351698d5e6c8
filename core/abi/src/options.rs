//! The host's table with which a plugin reads its options.

use std::ffi::c_char;

use abi_stable::StableAbi;

use crate::{Settings, Status};

/// The name of [`Options`], which the host offers. Since version 1.2.
pub const EXTENSION_OPTIONS: &str = "kvrack.options.1";

/// Reads options as typed values, as kvrack reads those of its own backends. Since version 1.2.
///
/// Use it within `describe` or `open`, on their thread, with the `settings` pointer that they got.
/// Ask for every key, present or not, and then call `finish`. An absent key gives `fallback`, a null
/// pointer or an empty list. So does a wrong value, which `finish` then reports.
///
/// Every text here ends in a zero byte, and every list in a null pointer. What these functions give
/// is the host's, and is valid until `describe` or `open` returns. A status that they give may be
/// returned as it is. The host shows the values in effect, so `describe` need not write them as JSON.
/// Any that it does write are shown too.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Options {
    /// 1 for `true`, `yes` or `on`, and 0 for `false`, `no` or `off`.
    pub boolean:
        unsafe extern "C" fn(settings: *const Settings, key: *const c_char, fallback: u32) -> u32,
    /// A whole number from `min` to `max`.
    pub integer: unsafe extern "C" fn(
        settings: *const Settings,
        key: *const c_char,
        fallback: u64,
        min: u64,
        max: u64,
    ) -> u64,
    /// A number from `min` to `max`.
    pub number: unsafe extern "C" fn(
        settings: *const Settings,
        key: *const c_char,
        fallback: f64,
        min: f64,
        max: f64,
    ) -> f64,
    /// Bytes, from a value such as `4GiB`. A `fallback` of `UINT64_MAX` means none, and is not shown.
    pub size:
        unsafe extern "C" fn(settings: *const Settings, key: *const c_char, fallback: u64) -> u64,
    /// Nanoseconds, from a value such as `500ms`.
    pub duration_ns:
        unsafe extern "C" fn(settings: *const Settings, key: *const c_char, fallback: u64) -> u64,
    /// The index of the value in the list `words`, which has 1 to 1,024. The first is the default.
    pub choice: unsafe extern "C" fn(
        settings: *const Settings,
        key: *const c_char,
        words: *const *const c_char,
    ) -> usize,
    /// Text.
    pub text: unsafe extern "C" fn(settings: *const Settings, key: *const c_char) -> *const c_char,
    /// An absolute path. A relative one starts at the config's folder, and `~` is expanded.
    pub path: unsafe extern "C" fn(settings: *const Settings, key: *const c_char) -> *const c_char,
    /// A list of such paths, from one or several.
    pub paths:
        unsafe extern "C" fn(settings: *const Settings, key: *const c_char) -> *const *const c_char,
    /// A list of URLs, from one or several. They are shown without user, password and query.
    pub urls:
        unsafe extern "C" fn(settings: *const Settings, key: *const c_char) -> *const *const c_char,
    /// Text that is never shown: the value of the key, or what is in the file that `KEY_file` names.
    /// Only `open` gets it. Within `describe` no file is read, and a secret comes as `<hidden>`.
    pub secret:
        unsafe extern "C" fn(settings: *const Settings, key: *const c_char) -> *const c_char,
    /// The value as JSON, for a nested section. It is not shown.
    pub json: unsafe extern "C" fn(settings: *const Settings, key: *const c_char) -> *const c_char,
    /// Fails for the first wrong value, or else for a key that was not asked for.
    pub finish: unsafe extern "C" fn(settings: *const Settings) -> Status,
    /// A mistake in the config that names the key, for a rule of the plugin's own. Call `finish`
    /// before complaining of a missing key, since a misspelt one is the better message.
    pub error: unsafe extern "C" fn(
        settings: *const Settings,
        key: *const c_char,
        problem: *const c_char,
    ) -> Status,
}
