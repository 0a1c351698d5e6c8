//! The check that a Rust plugin and its host were built with the same tables.
//!
//! It has a symbol of its own, which a C plugin leaves out. The symbol names the format of the
//! descriptions, so the checker can be replaced without a change to the tables. Each table is
//! described by itself, so that either side may have some that the other lacks.

use std::{ffi::c_void, ptr};

use abi_stable::{StableAbi, abi_stability::check_layout_compatibility, type_layout::TypeLayout};

use crate::*;

/// The name of the [`Describe`] function.
pub const SYMBOL: &str = "kvrack_layout_abi_stable_0_11";

/// Gives what [`describe`] gives in the plugin.
pub type Describe = unsafe extern "C" fn(name: Bytes) -> *const c_void;

/// Each table, by the name under which it is found. A new extension adds a line.
const TABLES: &[(&str, &TypeLayout)] = &[
    (ENTRY_SYMBOL, Plugin::LAYOUT),
    (EXTENSION_SEGMENTS, Segments::LAYOUT),
    (EXTENSION_DEVICES, Devices::LAYOUT),
    (EXTENSION_EXPIRY, Expiry::LAYOUT),
    (EXTENSION_PURGE, Purge::LAYOUT),
    (EXTENSION_METRICS, Metrics::LAYOUT),
    (EXTENSION_DROPS, Drops::LAYOUT),
    (EXTENSION_RESIZE, Resize::LAYOUT),
    (EXTENSION_LENDING, Lending::LAYOUT),
    (EXTENSION_STEPS, Steps::LAYOUT),
    (EXTENSION_LISTENER, Listener::LAYOUT),
    (EXTENSION_HEADERS, Headers::LAYOUT),
    (EXTENSION_WIPE, Wipe::LAYOUT),
    (EXTENSION_OPTIONS, Options::LAYOUT),
];

/// A description of the table of this name and of every type that it reaches, as they are in this
/// build. It is null for a table of a later version.
///
/// # Safety
///
/// As for [`Bytes::get`].
pub unsafe extern "C" fn describe(name: Bytes) -> *const c_void {
    // SAFETY: the caller's promise.
    let name = unsafe { name.get(usize::MAX) };
    let table = TABLES.iter().find(|(known, _)| name == Some(known.as_bytes()));
    table.map_or(ptr::null(), |(_, layout)| ptr::from_ref(*layout).cast())
}

/// Compares each table that a plugin and this build both know. The error lists the differences in
/// one of them, at length.
///
/// # Safety
///
/// `theirs` is the [`SYMBOL`] of a library that is never unloaded.
pub unsafe fn check(theirs: Describe) -> Result<(), String> {
    TABLES.iter().try_for_each(|&(name, ours)| {
        // SAFETY: the symbol's name fixes the type, and the library's statics live forever.
        match unsafe { theirs(Bytes::new(name.as_bytes())).cast::<TypeLayout>().as_ref() } {
            Some(theirs) => check_layout_compatibility(ours, theirs)
                .into_result()
                .map_err(|error| format!("{name}: {error}")),
            None if name == ENTRY_SYMBOL => Err(format!("{name} is not described")),
            None => Ok(()),
        }
    })
}
