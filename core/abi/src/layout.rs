//! The check that a Rust plugin and its host were built with the same tables.
//!
//! It has a symbol of its own, which a C plugin leaves out. The symbol names the format of the
//! description, so the checker can be replaced without a change to the tables.

use std::{ffi::c_void, ptr};

use abi_stable::{StableAbi, abi_stability::check_layout_compatibility, type_layout::TypeLayout};

use crate::{
    Devices, Drops, Expiry, Lending, Listener, Metrics, Plugin, Purge, Resize, Segments, Steps,
};

/// Every table of version 1.0, since [`Plugin`] reaches no extension by its type. This is frozen
/// too: a later table needs a struct and a symbol of its own.
#[repr(C)]
#[derive(StableAbi)]
struct Tables {
    plugin: Plugin,
    segments: Segments,
    devices: Devices,
    expiry: Expiry,
    purge: Purge,
    metrics: Metrics,
    drops: Drops,
    resize: Resize,
    lending: Lending,
    steps: Steps,
    listener: Listener,
}

/// The name of the [`Describe`] function.
pub const SYMBOL: &str = "kvrack_layout_abi_stable_0_11";

/// Gives what [`current`] gives in the plugin.
pub type Describe = unsafe extern "C" fn() -> *const c_void;

/// A description of the tables and of every type that they reach, as they are in this build.
pub fn current() -> *const c_void {
    ptr::from_ref(Tables::LAYOUT).cast()
}

/// Compares a plugin's description with this build's. The error lists every difference, at length.
///
/// # Safety
///
/// `theirs` is null, or came from the [`SYMBOL`] of a library that is never unloaded.
pub unsafe fn check(theirs: *const c_void) -> Result<(), String> {
    // SAFETY: the symbol's name fixes the type, and the library's statics live forever.
    let theirs = unsafe { theirs.cast::<TypeLayout>().as_ref() }.ok_or("the layout is null")?;
    check_layout_compatibility(Tables::LAYOUT, theirs).into_result().map_err(|e| e.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_published_extension_is_described() {
        let header = include_str!("../../../tests/c/v1.0/kvrack.h");
        let names = header
            .lines()
            .filter_map(|line| line.strip_prefix("#define KVRACK_EXTENSION_")?.split('.').nth(1));
        let fields = Tables::LAYOUT.get_fields().unwrap();
        let described: Vec<_> = fields.iter().skip(1).map(|field| field.name()).collect();
        assert_eq!(described, Vec::from_iter(names));
    }
}
