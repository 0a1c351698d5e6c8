//! The C tables between kvrack (the host) and its plugins.
//!
//! This is version 1 of the interface, and it is frozen: later releases only add to it.
//!
//! A plugin exports one function, `kvrack_plugin`, which returns its [`Plugin`] table.
//! For each tier the host opens one [`Instance`], and submits each [`Request`] to it.
//! The plugin gives each its [`Answer`] through the [`Host`] table.
//! Any thread may call any function, several at once. None may unwind or throw.
//!
//! # Ownership
//!
//! No allocation changes sides. Whoever wants to keep something copies it.
//!
//! - Tables, and the names in them, are valid until the process ends. A plugin is never unloaded.
//! - An argument, and all that it points to, is valid until the function returns.
//! - The bytes of a [`Span`] are valid until the plugin completes the call.
//! - The payload of a [`Loan`] is valid until the host gives it back.
//! - What a plugin returns, or writes through an `out` pointer, must stay valid until the same
//!   thread next calls the plugin.
//!
//! # Growth
//!
//! Within a major version no struct, parameter name or constant here changes, not even by adding
//! a field. A new feature or field comes in a new frozen table that `extension` finds by name, and
//! each side works without it, or refuses to start. Codes are integers, and their lists may grow:
//!
//! - The host sends a new `OP_*` or `LOCATION_*` only to an instance whose extension asks for it.
//! - A plugin passes over an unknown `HINT_*` or `CHANGE_*`, and takes any `REASON_*`.
//! - The host takes an unknown `STATUS_*` as a failure, with its flags and its message.
//! - A plugin reports a new `STORAGE_*` only if [`Host::interface`] has it.
#![allow(unsafe_code, reason = "the tables hold unsafe functions and raw pointers")]

mod bytes;
mod call;
mod extension;
pub mod layout;
mod listener;
mod options;
mod setup;
mod status;
mod table;

pub use bytes::{Bytes, view};
pub use call::*;
pub use extension::*;
pub use listener::*;
pub use options::*;
pub use setup::*;
pub use status::*;
pub use table::*;
