//! One rank's side of an engine. The methods are documented where they are implemented.
#![allow(unsafe_code)]

use std::time::Duration;

use kvrack::Connector;
use kvrack_connector::engine::{self, Finished, LayerView, Plan, Report, SharedMemory};
use pyo3::prelude::*;

use super::describe::Geometry;
use crate::{
    cuda::Cuda,
    error::{InputError, OrRaise},
    handle::WithStore,
    store::Store,
    tensor::{Tensor, check_one_place},
};

/// Runs one rank's part of each load and save.
#[pyclass(frozen, module = "kvrack._native")]
pub(super) struct Worker {
    inner: WithStore<engine::Worker>,
    /// A layer, if the KV is on a device. It is asked for the engine's stream.
    cuda_layer: Option<Py<PyAny>>,
    /// The name of each group's layout.
    #[pyo3(get)]
    layouts: Vec<String>,
    /// The length of the longest group's chunk.
    #[pyo3(get)]
    chunk_bytes: usize,
}

/// A job's report for the scheduler, and of a load its request and its invalid blocks.
type Ended = ((u64, bool, usize, usize), Option<String>, Vec<u32>);

#[pymethods]
impl Worker {
    /// `groups` has, for each layer group, a tensor for each layer. If those are on a device, this
    /// pins the pool, which takes about 0.04 s for each GiB.
    #[new]
    #[pyo3(signature = (
        store, geometry, rank, groups, blocks, threads, *,
        kernel_threshold=None, multiprocessors=None, pins_pool=true
    ))]
    #[expect(clippy::too_many_arguments, reason = "the last are keywords")]
    fn new(
        py: Python<'_>,
        store: &Store,
        geometry: &Geometry,
        rank: usize,
        groups: Vec<Vec<Bound<'_, PyAny>>>,
        blocks: usize,
        threads: usize,
        kernel_threshold: Option<usize>,
        multiprocessors: Option<u32>,
        pins_pool: bool,
    ) -> PyResult<Self> {
        let all = tensors(groups.iter().flatten())?;
        check_one_place(&all, "layer").or_raise()?;
        let first = groups.iter().flatten().zip(all).find(|(_, tensor)| tensor.cuda.is_some());
        let cuda_layer = first.map(|(layer, _)| layer.clone().unbind());
        let groups = groups.iter().zip(geometry.0.kept_blocks());
        let groups = groups.map(|(layers, chunk_blocks)| share(layers, blocks, chunk_blocks));
        let groups = groups.collect::<PyResult<Vec<_>>>()?;
        let layouts = groups.iter().map(|group| group.layout().name().into()).collect();
        let chunk_bytes =
            groups.iter().map(|group| group.layout().chunk_bytes()).fold(0, usize::max);
        let connector = Connector::new(store.0.manager()?, threads).or_raise()?;
        let connector =
            kernel_threshold.into_iter().fold(connector, Connector::with_kernel_threshold);
        let connector =
            multiprocessors.into_iter().fold(connector, Connector::with_multiprocessors);
        let connector = if pins_pool { connector } else { connector.without_pinning() };
        let runtime = store.0.process().runtime.handle().clone();
        let mut worker = engine::Worker::new(connector, runtime, rank, groups);
        store.0.process().wait(py, worker.pin_pool())?;
        Ok(Self { inner: WithStore::new(&store.0, worker), cuda_layer, layouts, chunk_bytes })
    }

    fn set_suspended(&self, is_suspended: bool) -> PyResult<()> {
        self.inner.with(|worker| worker.set_suspended(is_suspended))
    }

    fn begin(&self, py: Python<'_>, plan: Option<&[u8]>) -> PyResult<()> {
        let plan = plan.map(Plan::decode).transpose().or_raise()?;
        self.on_stream(py, |worker| worker.begin(plan.unwrap_or_default()))
    }

    fn computed(&self, py: Python<'_>) -> PyResult<()> {
        self.on_stream(py, engine::Worker::computed)
    }

    /// For each job: its number, whether it is complete, and the request if it is a load.
    fn poll(
        &self,
        py: Python<'_>,
        milliseconds: u64,
    ) -> PyResult<Vec<(u64, bool, Option<String>)>> {
        let brief = |((job, complete, _, _), loaded, _)| (job, complete, loaded);
        Ok(self.poll_reports(py, milliseconds)?.into_iter().map(brief).collect())
    }

    /// As `poll`, for an engine that can keep the valid start of a load that has failed.
    fn poll_reports(&self, py: Python<'_>, milliseconds: u64) -> PyResult<Vec<Ended>> {
        let poll = |worker: &mut engine::Worker| worker.poll(Duration::from_millis(milliseconds));
        let finished = match milliseconds {
            0 => self.inner.with(poll)?,
            _ => self.inner.detached(py, poll)?,
        };
        let describe = |Finished { report, loaded, invalid_blocks, error, .. }| {
            if let Some(error) = error {
                tracing::warn!(
                    "{} KV: {error}",
                    if loaded.is_some() { "loading" } else { "saving" }
                );
            }
            let Report { job, complete, valid_blocks, shared_chunks } = report;
            ((job, complete, valid_blocks, shared_chunks), loaded, invalid_blocks)
        };
        Ok(finished.into_iter().map(describe).collect())
    }

    fn settle(&self, py: Python<'_>, milliseconds: u64) -> PyResult<()> {
        self.inner
            .detached(py, |worker| worker.settle(Duration::from_millis(milliseconds)))?
            .or_raise()
    }
}

impl Worker {
    /// The jobs that `start` starts follow what the engine's current stream has been given.
    fn on_stream(&self, py: Python<'_>, start: impl FnOnce(&mut engine::Worker)) -> PyResult<()> {
        let cuda = self.cuda_layer.as_ref().map(|layer| Cuda::of(layer.bind(py))).transpose()?;
        self.inner.with(|worker| {
            // SAFETY: the layer keeps its stream alive, and it is set anew before each use.
            unsafe { worker.follow(cuda.and_then(|cuda| cuda.stream).unwrap_or(0)) };
            start(worker);
        })
    }
}

fn tensors<'a, 'py: 'a>(
    layers: impl IntoIterator<Item = &'a Bound<'py, PyAny>>,
) -> PyResult<Vec<Tensor>> {
    layers.into_iter().map(|layer| Tensor::of(layer, "the KV cache")).collect()
}

fn share(
    layers: &[Bound<'_, PyAny>],
    blocks: usize,
    chunk_blocks: usize,
) -> PyResult<SharedMemory> {
    let tensors = tensors(layers)?;
    let device = tensors.first().and_then(Tensor::device);
    let views = tensors.iter().map(view).collect::<PyResult<Vec<_>>>()?;
    // SAFETY: the tensors keep their writable memory allocated, and the adapter that made
    // this worker has its engine keep the rules.
    unsafe { SharedMemory::new(&views, device, blocks, chunk_blocks, tensors) }.or_raise()
}

fn view(tensor: &Tensor) -> PyResult<LayerView> {
    let described = || {
        let [blocks, heads, tokens, content] = tensor.axes[..] else { return None };
        let [a, b, c, d] = [blocks, heads, tokens, content].map(|axis| axis.stride.try_into().ok());
        let shape = [blocks.len, heads.len, tokens.len, content.len * tensor.item_bytes];
        let view = LayerView { address: tensor.address, shape, strides: [a?, b?, c?] };
        (tensor.writable && d? == tensor.item_bytes).then_some(view)
    };
    described().ok_or_else(|| {
        InputError::new_err(format!(
            "a layer's KV cache must be a writable [blocks, heads, tokens, content] with no gaps \
             in its content, but it has {:?}",
            tensor.axes
        ))
    })
}
