//! Chunks under names that an engine has made itself, each of which stands alone.

use futures_util::{StreamExt, stream};
use kvrack::{Chain, Lease, Manager, Namespace, Result, Wait};
use kvrack_manager::service::{claim_as_use, claim_uncounted};
use pyo3::prelude::*;

use super::{
    describe::{Fields, namespace},
    runs::Runs,
};
use crate::{error::OrRaise, handle::Handle, process::Local, store::Store};

/// How many names past a gap are asked for at once.
const ASKS: usize = 32;

/// The named chunks of one namespace.
#[pyclass(frozen, module = "kvrack._native")]
pub(super) struct Named {
    store: Handle,
    namespace: Namespace,
    is_counted: bool,
}

/// Which of some names are cached. They are kept from eviction until this drops, a minute at most.
#[pyclass(frozen, module = "kvrack._native")]
pub(super) struct Found {
    #[pyo3(get)]
    present: Vec<bool>,
    _leases: Local<Vec<Lease>>,
}

#[pymethods]
impl Named {
    /// Of all the ranks and pools that load the same tokens, only one `is_counted` as loading them.
    #[new]
    fn new(
        store: &Store,
        model: &str,
        salt: &str,
        chunk_tokens: usize,
        fields: Fields,
        is_counted: bool,
    ) -> PyResult<Self> {
        let namespace = namespace(model, &fields).salt(salt).chunk_tokens(chunk_tokens);
        Ok(Self { store: store.0.clone(), namespace: namespace.build().or_raise()?, is_counted })
    }

    /// How many of the names are cached before the first that is not.
    fn leading(&self, py: Python<'_>, names: Vec<String>) -> PyResult<usize> {
        self.on_chain(py, &names, async |manager, chain| Ok(manager.lookup(&chain).await.chunks()))
    }

    /// Asks for every name. Only the leading ones count as a hit.
    fn find(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Found> {
        let manager = self.store.manager()?;
        let process = self.store.process();
        process.wait(py, async {
            let mut leases = vec![manager.lookup(&self.namespace.opaque(&names)?).await];
            let leading = leases[0].chunks();
            let mut present: Vec<_> = (0..names.len()).map(|index| index < leading).collect();
            let ask = async |index: usize| {
                let alone = self.namespace.opaque([&names[index]])?;
                Result::<_>::Ok((index, claim_as_use(&manager, &alone, 0..1).await))
            };
            let mut answers = stream::iter(leading + 1..names.len()).map(ask).buffered(ASKS);
            while let Some((index, lease)) = answers.next().await.transpose()? {
                present[index] = lease.chunks() == 1;
                leases.extend(present[index].then_some(lease));
            }
            Ok(Found { present, _leases: Local::new(process, leases) })
        })
    }

    /// Says whether all were accepted or cached already. It waits for room, since engines call it
    /// from a thread of their own.
    fn put(&self, py: Python<'_>, names: Vec<String>, chunks: &Bound<'_, PyAny>) -> PyResult<bool> {
        let runs = Runs::to_read(chunks, names.len())?;
        self.on_chain(py, &names, async |manager, chain| {
            let mut store = manager.store(&chain, 0..chain.len(), runs.len(), Wait::ForRoom)?;
            while let Some(mut slot) = store.next().await {
                runs.gather(slot.index, slot.buffer.bytes_mut()?);
                store.commit(slot);
            }
            Ok(store.finish().await? == chain.len())
        })
    }

    /// Says which of the chunks now hold checked bytes. The others are untouched.
    fn get(
        &self,
        py: Python<'_>,
        names: Vec<String>,
        chunks: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<bool>> {
        let runs = Runs::to_write(chunks, names.len())?;
        self.on_chain(py, &names, async |manager, chain| {
            let mut loaded = Vec::with_capacity(chain.len());
            while loaded.len() < chain.len() {
                let rest = loaded.len()..chain.len();
                let lease = match self.is_counted {
                    true => manager.claim(&chain, rest.clone()).await,
                    false => claim_uncounted(&manager, &chain, rest.clone()).await,
                };
                let mut load = lease.load(rest);
                while let Some(chunk) = load.next().await {
                    runs.scatter(loaded.len(), chunk.bytes()?)?;
                    loaded.push(true);
                }
                loaded.extend((loaded.len() < chain.len()).then_some(false));
            }
            Ok(loaded)
        })
    }
}

impl Named {
    fn on_chain<T: Send, Work: Future<Output = Result<T>> + Send>(
        &self,
        py: Python<'_>,
        names: &[String],
        work: impl FnOnce(Manager, Chain) -> Work + Send,
    ) -> PyResult<T> {
        let manager = self.store.manager()?;
        self.store.process().wait(py, async { work(manager, self.namespace.opaque(names)?).await })
    }
}
