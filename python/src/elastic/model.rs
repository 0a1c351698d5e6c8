//! `kvrack.elastic.Model`: weights and KV blocks that sleep and wake.

use std::{sync::Arc, time::Duration};

use kvrack::{
    PrefixKeeper,
    elastic::{self, KvOptions, MappingLease, Worker},
};
use kvrack_lock::Mutex;
use pyo3::{prelude::*, types::PyTuple};

use super::{budget::Budget, owned::Owned, span::Span};
use crate::{
    cache::Cache,
    error::{InputError, OrRaise, detached},
    integers::{Integers, amount},
    items::list,
    process::Local,
};

/// One allocation of a KV block, which serves as an index. It is void once freed, or after a sleep.
#[pyclass(frozen, eq, hash, from_py_object, module = "kvrack.elastic")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Block(elastic::Block);

#[pymethods]
impl Block {
    fn __index__(&self) -> usize {
        self.0.index()
    }

    fn __repr__(&self) -> String {
        format!("<kvrack.elastic.Block {}>", self.0.index())
    }
}

fn inner(blocks: Vec<Block>) -> Vec<elastic::Block> {
    blocks.into_iter().map(|block| block.0).collect()
}

/// Keeps blocks and weights mapped, and their model awake, until its `with` ends.
#[pyclass(frozen, module = "kvrack.elastic")]
pub(super) struct Lease(Local<Mutex<Option<Owned<MappingLease>>>>);

#[pymethods]
impl Lease {
    fn __enter__(&self) -> PyResult<()> {
        if self.0.get()?.lock().is_none() {
            return Err(InputError::new_err("this lease has ended; call model.lease again"));
        }
        Ok(())
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        drop(self.0.get().map(|lease| lease.lock().take()));
    }
}

/// A model's memory on the budget's device: `weights_size` bytes, and for each of `layers` an array
/// of `blocks` blocks of `block_size` bytes. It starts asleep.
///
/// Tensors of it outlast sleep. Writing to a block that is not allocated, or to the weights of a
/// sleeping model, may end the process.
#[pyclass(frozen, module = "kvrack.elastic")]
pub(super) struct Model(Arc<Local<Owned<Arc<elastic::Model>>>>);

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (
        budget, *, layers, blocks, block_size, weights_size=0, min_pages=1, map_ahead=4, max_idle=8
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        budget: &Budget,
        #[pyo3(from_py_with = amount)] layers: usize,
        #[pyo3(from_py_with = amount)] blocks: usize,
        #[pyo3(from_py_with = amount)] block_size: usize,
        #[pyo3(from_py_with = amount)] weights_size: usize,
        #[pyo3(from_py_with = amount)] min_pages: usize,
        #[pyo3(from_py_with = amount)] map_ahead: usize,
        #[pyo3(from_py_with = amount)] max_idle: usize,
    ) -> PyResult<Self> {
        let mut kv = KvOptions::new(layers, blocks, block_size);
        (kv.min_pages, kv.map_ahead, kv.max_idle) = (min_pages, map_ahead, max_idle);
        let (mapper, pages) = (budget.mapper.clone(), budget.pages.get()?);
        let model = detached(py, || elastic::Model::new(mapper, pages, weights_size, &kv))?;
        Ok(Self(Arc::new(Local::new(budget.pages.process(), Owned::new(Arc::new(model))))))
    }

    /// The bytes of the weights. They are zeros after each wake.
    #[getter]
    fn weights(&self) -> PyResult<Span> {
        let model = self.0.get()?;
        Ok(self.span(model, model.weights_address(), model.weights_size()))
    }

    /// The bytes of each layer's blocks.
    #[getter]
    fn layers(&self) -> PyResult<Vec<Span>> {
        let model = self.0.get()?;
        let size = model.kv().options().blocks * model.kv().options().block_size;
        Ok(model.kv().layer_addresses().iter().map(|at| self.span(model, *at, size)).collect())
    }

    /// Whether it can allocate.
    #[getter]
    fn is_awake(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_awake())
    }

    /// The pages of the budget that it holds.
    #[getter]
    fn mapped_pages(&self, py: Python<'_>) -> PyResult<usize> {
        let model = self.0.get()?;
        Ok(py.detach(|| model.mapped_pages()))
    }

    /// `count` blocks or none. They may hold this model's old bytes.
    fn allocate(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = amount)] count: usize,
    ) -> PyResult<Vec<Block>> {
        let kv = self.0.get()?.kv();
        Ok(detached(py, || kv.allocate(count))?.into_iter().map(Block).collect())
    }

    /// Frees all of `blocks`, or none if one is void or given twice.
    fn free(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = list)] blocks: Vec<Block>,
    ) -> PyResult<()> {
        let kv = self.0.get()?.kv();
        detached(py, || kv.free(&inner(blocks)))
    }

    /// For a `with` around the use of `blocks` or the weights, where another thread may free or
    /// sleep.
    fn lease(&self, #[pyo3(from_py_with = list)] blocks: Vec<Block>) -> PyResult<Lease> {
        let lease = self.0.get()?.kv().lease(&inner(blocks)).or_raise()?;
        Ok(Lease(Local::new(self.0.process(), Mutex::new(Some(Owned::new(lease))))))
    }

    /// Unmaps the pages that hold no block, down to `min_pages`.
    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        let kv = self.0.get()?.kv();
        detached(py, || kv.trim())
    }

    /// Maps the weights and `min_pages`, or stays asleep and holds nothing.
    fn wake(&self, py: Python<'_>) -> PyResult<()> {
        let model = self.0.get()?;
        detached(py, || model.wake())
    }

    /// Unmaps everything, and makes every block void. If leases outlast `timeout` seconds, it stays
    /// awake.
    #[pyo3(signature = (*, timeout=30.0))]
    fn sleep(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let (model, timeout) = (self.0.get()?, seconds(timeout)?);
        detached(py, || model.sleep(timeout))
    }

    /// As `sleep`, after storing each prompt, which is its tokens and its blocks. It says how many
    /// tokens of each were stored. The cache's pages are this model's layers.
    #[pyo3(signature = (cache, prompts, *, timeout=30.0))]
    fn save_and_sleep(
        &self,
        py: Python<'_>,
        cache: &Cache,
        #[pyo3(from_py_with = list)] prompts: Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>)>,
        timeout: f64,
    ) -> PyResult<Vec<usize>> {
        let (keeper, timeout) = (self.keeper(py, cache)?, seconds(timeout)?);
        let read = |(tokens, blocks)| Ok((Integers::of(&tokens, "tokens")?, inner(list(&blocks)?)));
        let prompts = prompts.into_iter().map(read).collect::<PyResult<Vec<_>>>()?;
        let chunks = self.0.process().wait(py, async {
            let chains = prompts.iter().map(|(tokens, _)| cache.chain(tokens));
            let chains = chains.collect::<kvrack::Result<Vec<_>>>()?;
            let blocks = prompts.iter().map(|(_, blocks)| blocks.as_slice());
            let prompts: Vec<_> = chains.iter().zip(blocks).collect();
            keeper.sleep(&prompts, timeout).await
        })?;
        Ok(chunks.iter().map(|chunks| chunks * cache.chunk_tokens()).collect())
    }

    /// New blocks that hold the cached chunks of `tokens`, from chunk `start` on. What is not in
    /// them must be computed again.
    #[pyo3(signature = (cache, tokens, *, start=0))]
    fn restore(
        &self,
        py: Python<'_>,
        cache: &Cache,
        tokens: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = amount)] start: usize,
    ) -> PyResult<Vec<Block>> {
        let (keeper, tokens) = (self.keeper(py, cache)?, Integers::of(tokens, "tokens")?);
        let restore = async { keeper.restore(&cache.chain(&tokens)?, start).await };
        Ok(self.0.process().wait(py, restore)?.into_iter().map(Block).collect())
    }
}

impl Model {
    fn span(&self, model: &elastic::Model, address: usize, size: usize) -> Span {
        Span { address, size, location: model.kv().location(), owner: self.0.clone() }
    }

    /// The cache's identity describes its pages, so only those may be stored under it.
    #[allow(unsafe_code)]
    fn keeper(&self, py: Python<'_>, cache: &Cache) -> PyResult<PrefixKeeper> {
        let (model, pages) = (&**self.0.get()?, cache.pages()?);
        let (connector, paged) = (pages.tuned(cache.store.connector()?), pages.locate(py)?);
        // SAFETY: the mapper is kvrack's own. As with any call that lets go of the GIL, the caller
        // does not write the blocks that it has lent.
        let keeper =
            unsafe { PrefixKeeper::new(connector, model.clone(), paged.layout.chunk_blocks()) };
        let keeper = keeper.or_raise()?;
        if paged.layout != *keeper.layout() || paged.starts != model.kv().layer_addresses() {
            return Err(InputError::new_err(
                "the cache's pages are not this model's layers; make them of a contiguous tensor \
                 for each of model.layers, with the blocks as its first axis",
            ));
        }
        Ok(keeper)
    }
}

/// Wakes all of `models`, such as the ranks of one, or none.
#[pyfunction]
pub(super) fn wake(py: Python<'_>, models: Vec<Py<Model>>) -> PyResult<()> {
    let models = models.iter().map(|model| model.get().0.get()).collect::<PyResult<Vec<_>>>()?;
    detached(py, || {
        elastic::wake(&models.iter().map(|model| &****model as &dyn Worker).collect::<Vec<_>>())
    })
}

fn seconds(timeout: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(timeout)
        .map_err(|_| InputError::new_err(format!("timeout is {timeout}; give seconds, from 0 up")))
}
