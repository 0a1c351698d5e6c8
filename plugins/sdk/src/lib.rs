//! Exports a backend as a kvrack plugin: implement [`Backend`] and [`Factory`], and call
//! [`export!`] once in a crate of type `cdylib`. For a [`Listener`], call [`export_listener!`].
//!
//! - Each open backend has a tokio runtime of its own, so timers, sockets and `spawn` work.
//! - A panic fails the call in which it happens, as [`ErrorKind::Internal`].
//! - Events of [`tracing`] reach the host's log.
//! - Buffers are the host's own memory. A call ends only when the last handle to its buffers has
//!   dropped, so hold a payload for longer with [`Buffer::keep`], never with `clone`.

mod answer;
mod export;
mod extension;
mod instance;
mod lending;
mod listener;
mod log;
mod request;
mod setup;
mod sync;
mod task;
#[cfg(test)]
mod tests;
mod ticket;

pub use kvrack_backend::*;
pub use {tokio, tracing};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/plugins.md")]
struct Tutorial;

/// What [`export!`] expands to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use kvrack_abi::{Bytes, Plugin, layout::describe as layout};

    pub use crate::{export::entry, listener::entry as listener_entry, task::Threads};
}

/// Makes this library the plugin of a [`Factory`], given as an expression.
///
/// ```
/// # use std::sync::Arc;
/// # use kvrack_sdk::{Backend, Description, Factory, Result, Settings, Storage, async_trait};
/// struct AcmeFactory;
///
/// #[async_trait]
/// impl Factory for AcmeFactory {
///     fn name(&self) -> &str {
///         "acme"
///     }
///
///     fn describe(&self, settings: &Settings) -> Result<Description> {
///         Ok(Description::new(Storage::Shared, settings.options()?.finish()?))
///     }
///
///     async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
///         // Connect, and return the backend.
/// #       Err(kvrack_sdk::Error::config(&settings.tier))
///     }
/// }
///
/// kvrack_sdk::export!(AcmeFactory);
/// ```
///
/// Calls run on the plugin's own threads, so one that blocks stalls only its tier.
/// `export!(AcmeFactory, never_blocks)` runs each on the host's thread that waits for it, as if the
/// backend were linked in. That saves two thread switches, and a call that does block then
/// stalls the host.
#[macro_export]
macro_rules! export {
    (@table $table:expr) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn kvrack_plugin() -> *const $crate::__private::Plugin {
                $table
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn kvrack_layout_abi_stable_0_11(
                name: $crate::__private::Bytes,
            ) -> *const ::std::ffi::c_void {
                // SAFETY: the host keeps the name valid until this returns.
                unsafe { $crate::__private::layout(name) }
            }
        };
    };
    (@on $threads:ident, $factory:expr) => {
        $crate::export!(@table $crate::__private::entry(
            || ::std::boxed::Box::new($factory),
            ::std::env!("CARGO_PKG_VERSION"),
            $crate::__private::Threads::$threads,
        ));
    };
    ($factory:expr $(,)?) => {
        $crate::export!(@on Plugin, $factory);
    };
    ($factory:expr, never_blocks $(,)?) => {
        $crate::export!(@on Host, $factory);
    };
}

/// Makes this library the plugin of a [`ListenerFactory`], given as an expression. A library calls
/// either this or [`export!`].
///
/// Each listener runs on a thread of the host's, with no tokio runtime, and may block.
#[macro_export]
macro_rules! export_listener {
    ($factory:expr $(,)?) => {
        $crate::export!(@table $crate::__private::listener_entry(
            || ::std::boxed::Box::new($factory),
            ::std::env!("CARGO_PKG_VERSION"),
        ));
    };
}
