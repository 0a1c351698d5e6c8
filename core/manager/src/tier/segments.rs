//! Registers each segment with a backend on first use, and unregisters it when it has retired.

use std::{collections::HashMap, sync::Arc};

use kvrack_backend::{Backend, Segment};
use kvrack_lock::Mutex;
use tokio::sync::OnceCell;

pub(crate) struct Segments {
    /// `None` if it registers nothing.
    backend: Option<Arc<dyn Backend>>,
    offers: Mutex<HashMap<u64, Arc<Offer>>>,
}

struct Offer {
    segment: Segment,
    /// Whether the backend took it. A refusal is not tried again, since I/O works without.
    registered: OnceCell<bool>,
}

impl Segments {
    pub(crate) fn of(backend: &Arc<dyn Backend>) -> Arc<Self> {
        let backend = backend.info().registers_segments.then(|| backend.clone());
        Arc::new(Self { backend, offers: Mutex::default() })
    }

    /// Waits until the backend has been offered each of `segments`.
    pub(crate) fn register<I: Iterator<Item = Option<Segment>>>(
        self: Arc<Self>,
        segments: I,
    ) -> impl Future<Output = ()> + use<I> {
        let wanted = segments.take_while(|_| self.backend.is_some()).flatten();
        let entries = wanted.map(|segment| {
            let entry = |segment| Arc::new(Offer { segment, registered: OnceCell::new() });
            self.offers.lock().entry(segment.id()).or_insert_with(|| entry(segment)).clone()
        });
        let new: Vec<_> = entries.filter(|offer| !offer.registered.initialized()).collect();
        let this = self.clone();
        async move {
            let Some(backend) = this.backend.as_ref().filter(|_| !new.is_empty()) else { return };
            this.unregister_retired().await;
            for Offer { segment, registered } in new.iter().map(Arc::as_ref) {
                let register = async || {
                    let refusal = backend.register(segment.clone()).await.err();
                    refusal
                        .inspect(|error| tracing::warn!("{segment:?} stays unregistered: {error}"))
                        .is_none()
                };
                registered.get_or_init(register).await;
            }
        }
    }

    pub(crate) async fn unregister_retired(&self) {
        let Some(backend) = &self.backend else { return };
        let retired: Vec<_> =
            self.offers.lock().extract_if(|_, offer| offer.segment.is_retired()).collect();
        for (id, offer) in retired {
            if offer.registered.get() == Some(&true)
                && let Err(error) = backend.unregister(id).await
            {
                tracing::warn!("unregistering {:?}: {error}", offer.segment);
            }
        }
    }
}
