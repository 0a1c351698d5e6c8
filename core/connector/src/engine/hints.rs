//! Pins, unpins and prefetches that a request asks for. They run beside the engine, which hears
//! nothing of how they end.

use std::time::Duration;

use kvrack_manager::{Chain, Manager};
use serde::{Deserialize, Serialize};
use tokio::{runtime::Handle, sync::Semaphore};

/// The hints that a process works on at once. More are dropped.
static AT_ONCE: Semaphore = Semaphore::const_new(64);

/// What a request asks to be done with its prompt's chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hint {
    /// [Pins](Manager::pin) them for this long.
    Pin(Duration),
    /// [Ends](Manager::unpin) their pin.
    Unpin,
    /// [Brings](Manager::prefetch) them into RAM.
    Prefetch,
}

pub(super) fn start(manager: &Manager, runtime: &Handle, chain: Chain, hint: Hint) {
    let Ok(permit) = AT_ONCE.try_acquire() else {
        return tracing::warn!("a request's hint is dropped, since too many are under way");
    };
    let manager = manager.clone();
    runtime.spawn(async move {
        let done = match hint {
            Hint::Pin(time) => manager.pin(&chain, Some(time)).await.map(drop),
            Hint::Unpin => manager.unpin(&chain).await.map(drop),
            Hint::Prefetch => manager.prefetch(&chain).await.map(drop),
        };
        drop(permit);
        done.inspect_err(|error| tracing::warn!("a request's hint is refused: {error}"))
    });
}
