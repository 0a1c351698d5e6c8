//! The check that a Rust plugin and its host were built with the same tables.
//!
//! It has a symbol of its own, which a C plugin leaves out. The symbol names the format of the
//! description, so the checker can be replaced without a change to the tables.

use std::{ffi::c_void, ptr};

use abi_stable::{StableAbi, abi_stability::check_layout_compatibility, type_layout::TypeLayout};

use crate::Plugin;

/// The name of the [`Describe`] function.
pub const SYMBOL: &str = "kvrack_layout_abi_stable_0_11";

/// Gives what [`current`] gives in the plugin.
pub type Describe = unsafe extern "C" fn() -> *const c_void;

/// A description of [`Plugin`] and of every type that it reaches, as they are in this build.
pub fn current() -> *const c_void {
    ptr::from_ref(Plugin::LAYOUT).cast()
}

/// Compares a plugin's description with this build's. The error lists every difference, at length.
///
/// # Safety
///
/// `theirs` is null, or came from the [`SYMBOL`] of a library that is never unloaded.
pub unsafe fn check(theirs: *const c_void) -> Result<(), String> {
    // SAFETY: the symbol's name fixes the type, and the library's statics live forever.
    let theirs = unsafe { theirs.cast::<TypeLayout>().as_ref() }.ok_or("the layout is null")?;
    check_layout_compatibility(Plugin::LAYOUT, theirs).into_result().map_err(|e| e.to_string())
}
