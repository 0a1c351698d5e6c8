//! One rank's side of an engine. The methods are documented where they are implemented.
#![allow(unsafe_code)]

use std::time::Duration;

use kvrack::Connector;
use kvrack_connector::engine::{self, Finished, LayerView, Plan, SharedMemory};
use pyo3::prelude::*;

use super::{Bond, Geometry};
use crate::{
    error::{InputError, OrRaise},
    store::Store,
    tensor::Tensor,
};

/// Runs one rank's part of each load and save.
#[pyclass(frozen, module = "kvrack._native")]
pub(super) struct Worker {
    bond: Bond<engine::Worker>,
    /// The name of each group's layout.
    #[pyo3(get)]
    layouts: Vec<String>,
    /// The length of the longest group's chunk.
    #[pyo3(get)]
    chunk_bytes: usize,
}

#[pymethods]
impl Worker {
    /// `groups` has, for each layer group, a tensor for each layer.
    #[new]
    fn new(
        store: &Store,
        geometry: &Geometry,
        rank: usize,
        groups: Vec<Vec<Bound<'_, PyAny>>>,
        blocks: usize,
        threads: usize,
    ) -> PyResult<Self> {
        let groups = groups.iter().zip(geometry.0.kept_blocks());
        let groups = groups.map(|(layers, chunk_blocks)| share(layers, blocks, chunk_blocks));
        let groups = groups.collect::<PyResult<Vec<_>>>()?;
        let layouts = groups.iter().map(|group| group.layout().name().into()).collect();
        let chunk_bytes =
            groups.iter().map(|group| group.layout().chunk_bytes()).fold(0, usize::max);
        let connector = Connector::new(store.manager()?, threads).or_raise()?;
        let runtime = store.process().runtime.handle().clone();
        let worker = engine::Worker::new(connector, runtime, rank, groups);
        Ok(Self { bond: Bond::new(store, worker), layouts, chunk_bytes })
    }

    fn begin(&self, plan: Option<&[u8]>) -> PyResult<()> {
        let plan = plan.map(Plan::decode).transpose().or_raise()?;
        self.bond.with(|worker| worker.begin(plan.unwrap_or_default()))
    }

    fn computed(&self) -> PyResult<()> {
        self.bond.with(engine::Worker::computed)
    }

    /// For each job: its number, whether it is complete, and the request if it is a load.
    fn poll(
        &self,
        py: Python<'_>,
        milliseconds: u64,
    ) -> PyResult<Vec<(u64, bool, Option<String>)>> {
        let poll = |worker: &mut engine::Worker| worker.poll(Duration::from_millis(milliseconds));
        let finished = match milliseconds {
            0 => self.bond.with(poll)?,
            _ => self.bond.detached(py, poll)?,
        };
        let describe = |Finished { report, loaded, error, .. }| {
            if let Some(error) = error {
                tracing::warn!(
                    "{} KV: {error}",
                    if loaded.is_some() { "loading" } else { "saving" }
                );
            }
            (report.job, report.complete, loaded)
        };
        Ok(finished.into_iter().map(describe).collect())
    }

    fn settle(&self, py: Python<'_>, milliseconds: u64) -> PyResult<()> {
        self.bond.detached(py, |worker| worker.settle(Duration::from_millis(milliseconds)))
    }
}

fn share(
    layers: &[Bound<'_, PyAny>],
    blocks: usize,
    chunk_blocks: usize,
) -> PyResult<SharedMemory> {
    let tensors = layers.iter().map(|layer| Tensor::of(layer, "the KV cache"));
    let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
    let views = tensors.iter().map(view).collect::<PyResult<Vec<_>>>()?;
    // SAFETY: the tensors keep their writable host memory allocated, and the adapter that made
    // this worker has its engine keep the rules.
    unsafe { SharedMemory::new(&views, blocks, chunk_blocks, tensors) }.or_raise()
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
