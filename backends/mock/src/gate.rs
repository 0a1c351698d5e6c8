//! Holds calls until a test lets them go.

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default)]
struct State {
    arrived: u64,
    open: bool,
}

/// Holds the calls of one [`Op`](crate::Op) before they touch buffers or records. It opens when
/// dropped.
#[derive(Debug)]
#[must_use = "a gate opens when it is dropped"]
pub struct Gate(pub(crate) Barrier);

impl Gate {
    /// Resolves once this many items in all have reached the gate.
    pub async fn arrived(&self, items: u64) {
        self.0.until(|state| state.arrived >= items).await;
    }

    /// Lets every held call do its work, and holds no more.
    pub fn open(&self) {
        self.0.open();
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}

/// A gate as the calls see it. It starts closed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Barrier(watch::Sender<State>);

impl Barrier {
    pub(crate) fn open(&self) {
        self.0.send_modify(|state| state.open = true);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.borrow().open
    }

    pub(crate) fn arrive(&self, items: u64) {
        self.0.send_modify(|state| state.arrived += items);
    }

    pub(crate) async fn opened(&self) {
        self.until(|state| state.open).await;
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        // It fails only without a sender, and `self` is one.
        let _ = self.0.subscribe().wait_for(holds).await;
    }
}
