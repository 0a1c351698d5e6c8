//! `kvrack.Cache`: puts and lookups within one namespace.

use std::{sync::Arc, time::Duration};

use kvrack::{Chain, Namespace, Wait};
use pyo3::prelude::*;

use crate::{
    buffers::Buffers, error::InputError, handle::Handle, hit::Hit, integers::Integers,
    pages::Chunked,
};

/// The chunks of one model, layout and tenant. `Store.cache` makes it.
#[pyclass(frozen, module = "kvrack")]
pub(crate) struct Cache {
    pub(crate) store: Handle,
    namespace: Namespace,
    pages: Option<Arc<Chunked>>,
}

#[pymethods]
impl Cache {
    /// The tokens in a chunk.
    #[getter]
    pub(crate) fn chunk_tokens(&self) -> usize {
        self.namespace.chunk_tokens()
    }

    /// Stores a buffer for each full chunk of `tokens`, and says how many were accepted or cached
    /// already. With `wait=False`, what has no room at once is dropped and counted.
    #[pyo3(signature = (tokens, chunks, *, wait=true))]
    fn put(
        &self,
        py: Python<'_>,
        tokens: &Bound<'_, PyAny>,
        chunks: &Bound<'_, PyAny>,
        wait: bool,
    ) -> PyResult<usize> {
        let manager = self.store.manager()?;
        let tokens = Integers::of(tokens, "tokens")?;
        let chunks = Buffers::of(chunks, "chunks", tokens.len() / self.chunk_tokens())?;
        let connector = chunks.device().map(|_| self.store.connector()).transpose()?;
        self.store.process().wait(py, async {
            if let (Some(pages), Some(has)) = (&self.pages, chunks.chunk_bytes())
                && has != pages.chunk_bytes
            {
                let needs = pages.chunk_bytes;
                let message = format!("chunks[0] has {has} bytes, and one of these pages {needs}");
                return Err(kvrack::Error::input(message));
            }
            let (chain, wait) = (self.chain(&tokens)?, waiting(wait));
            match connector {
                Some(connector) => chunks.put_from(&connector, &chain, wait).await,
                None => manager.put(&chain, &chunks.sources()?, wait).await,
            }
        })
    }

    /// As `put`, from the cache's pages. `block_ids` is the prompt's block table.
    #[pyo3(signature = (tokens, block_ids, *, wait=true))]
    #[allow(unsafe_code)]
    fn put_blocks(
        &self,
        py: Python<'_>,
        tokens: &Bound<'_, PyAny>,
        block_ids: &Bound<'_, PyAny>,
        wait: bool,
    ) -> PyResult<usize> {
        let (connector, pages) = (self.store.connector()?, self.pages()?);
        let tokens = Integers::of(tokens, "tokens")?;
        let (table, paged) = (Integers::of(block_ids, "block_ids")?, pages.locate(py)?);
        self.store.process().wait(py, async {
            let (chain, table) = (self.chain(&tokens)?, table.copy()?);
            let chunks = 0..chain.len();
            let blocks = pages.blocks(&table, &chunks)?;
            // SAFETY: it ends with this block and is only read. The caller has lent these blocks.
            let memory = unsafe { paged.memory() }?;
            pages.tuned(connector).store(&chain, chunks, &memory, blocks, waiting(wait)).await
        })
    }

    /// Finds the longest cached prefix of `tokens`, and keeps it from eviction until the hit is
    /// closed.
    fn lookup(&self, py: Python<'_>, tokens: &Bound<'_, PyAny>) -> PyResult<Hit> {
        let (manager, tokens) = (self.store.manager()?, Integers::of(tokens, "tokens")?);
        let lookup = async { Ok(manager.lookup(&self.chain(&tokens)?).await) };
        let lease = self.store.process().wait(py, lookup)?;
        let prompt_chunks = tokens.len() / self.chunk_tokens();
        Ok(Hit::new(self.store.clone(), self.pages.clone(), lease, prompt_chunks))
    }

    /// Keeps the chunks of `tokens` from eviction, for `seconds` or until they are unpinned, also if
    /// they are stored later. It gives the tokens that are kept now.
    #[pyo3(signature = (tokens, seconds=None))]
    fn pin(
        &self,
        py: Python<'_>,
        tokens: &Bound<'_, PyAny>,
        seconds: Option<f64>,
    ) -> PyResult<u64> {
        let time = seconds.map(|seconds| {
            Duration::try_from_secs_f64(seconds).ok().filter(|it| it.as_millis() > 0).ok_or_else(
                || {
                    InputError::new_err(format!(
                        "seconds is {seconds}; give a positive number, or None"
                    ))
                },
            )
        });
        let (manager, time) = (self.store.manager()?, time.transpose()?);
        let tokens = Integers::of(tokens, "tokens")?;
        let pin = async { manager.pin(&self.chain(&tokens)?, time).await };
        Ok(self.store.process().wait(py, pin)?.held_tokens)
    }

    /// Ends the pin of `tokens`, and says whether there was one.
    fn unpin(&self, py: Python<'_>, tokens: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (manager, tokens) = (self.store.manager()?, Integers::of(tokens, "tokens")?);
        self.store.process().wait(py, async { manager.unpin(&self.chain(&tokens)?).await })
    }

    /// Brings the cached prefix of `tokens` into RAM, and gives its length in tokens.
    fn prefetch(&self, py: Python<'_>, tokens: &Bound<'_, PyAny>) -> PyResult<usize> {
        let (manager, tokens) = (self.store.manager()?, Integers::of(tokens, "tokens")?);
        let prefetch = async { manager.prefetch(&self.chain(&tokens)?).await };
        Ok(self.store.process().wait(py, prefetch)? * self.chunk_tokens())
    }
}

impl Cache {
    pub(crate) fn new(store: Handle, namespace: Namespace, pages: Option<Chunked>) -> Self {
        Self { store, namespace, pages: pages.map(Arc::new) }
    }

    pub(crate) fn pages(&self) -> PyResult<&Chunked> {
        Chunked::required(self.pages.as_deref())
    }

    pub(crate) fn chain(&self, tokens: &Integers) -> kvrack::Result<Chain> {
        self.namespace.chain(&tokens.read()?)
    }
}

fn waiting(wait: bool) -> Wait {
    if wait { Wait::ForRoom } else { Wait::Never }
}
