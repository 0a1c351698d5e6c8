//! What adapters for inference engines are made of. It is not public.

mod named;
mod runs;
mod scheduler;
mod worker;

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

use kvrack::{Namespace, NamespaceBuilder};
use kvrack_connector::engine::{self, Group, Kind, Ranks};
use kvrack_lock::Mutex;
use pyo3::{prelude::*, types::PyList};

use crate::{
    buffers::Buffers,
    error::{Error, InputError, OrRaise},
    process::{Local, Process},
    store::Store,
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(ensure_server, module)?)?;
    module.add_function(wrap_pyfunction!(inspect, module)?)?;
    module.add_function(wrap_pyfunction!(pinned_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(row_sums, module)?)?;
    module.add_class::<Geometry>()?;
    module.add_class::<named::Found>()?;
    module.add_class::<named::Named>()?;
    module.add_class::<scheduler::Scheduler>()?;
    module.add_class::<worker::Worker>()
}

/// The socket of a server for `config`, and whether it had to be started with `command`.
#[pyfunction]
fn ensure_server(
    py: Python<'_>,
    command: Vec<OsString>,
    config: Option<PathBuf>,
) -> PyResult<(PathBuf, bool)> {
    let server =
        Process::current(py)?.wait(py, kvrack::ensure_server(&command, config.as_deref()))?;
    Ok((server.socket, server.is_new))
}

/// What `kvrack status --json` prints for the server at `socket`.
#[pyfunction]
fn inspect(py: Python<'_>, socket: PathBuf) -> PyResult<String> {
    let report = Process::current(py)?.wait(py, kvrack::inspect(socket))?;
    serde_json::to_string(&report).map_err(|error| Error::new_err(error.to_string()))
}

/// How much memory of pools this process has pinned for its GPUs.
#[pyfunction]
fn pinned_bytes() -> usize {
    kvrack_connector::pinned_bytes()
}

/// [`kvrack_kernels::row_sums`] of a contiguous array. Keys and sums have 8 bytes each.
#[pyfunction]
fn row_sums(py: Python<'_>, array: &Bound<'_, PyAny>, keys: &[u8]) -> PyResult<Vec<u8>> {
    let keys: Vec<_> = keys.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let buffers = Buffers::of(PyList::new(py, [array])?.as_any(), "the array", 1)?;
    let spans = buffers.sources().or_raise()?;
    Ok(py.detach(|| {
        let sums = spans.iter().flat_map(|span| kvrack_kernels::row_sums(span, &keys));
        sums.flat_map(u64::to_le_bytes).collect()
    }))
}

type Fields = BTreeMap<String, String>;

fn namespace(model: &str, fields: &Fields) -> NamespaceBuilder {
    fields.iter().fold(Namespace::builder(model), |namespace, (name, value)| match name.as_str() {
        "revision" => namespace.revision(value),
        "dtype" => namespace.dtype(value),
        "layout" => namespace.layout(value),
        _ => namespace.field(name, value),
    })
}

/// The layer groups and ranks of an engine.
#[pyclass(frozen, module = "kvrack._native")]
struct Geometry(engine::Geometry);

/// A Python object with these attributes.
#[derive(FromPyObject)]
struct DescribedGroup {
    kind: String,
    block_tokens: usize,
    window_tokens: usize,
    is_context_sharded: bool,
    #[pyo3(default = 1)]
    replicas: usize,
}

impl DescribedGroup {
    fn group(&self) -> PyResult<Group> {
        let kind = match self.kind.as_str() {
            "full" => Kind::Full,
            "window" => Kind::Window(self.window_tokens),
            "recurrent" => Kind::Recurrent,
            other => return Err(InputError::new_err(format!("{other} is no kind of layer group"))),
        };
        let mut group = Group::new(kind, self.block_tokens);
        (group.context_sharded, group.replicas) = (self.is_context_sharded, self.replicas);
        Ok(group)
    }
}

#[pymethods]
impl Geometry {
    /// `ranks` is tensor by pipeline, and `decode_context` is its ranks and its interleave.
    #[new]
    fn new(
        groups: Vec<DescribedGroup>,
        ranks: (usize, usize),
        decode_context: (usize, usize),
        chunk_tokens: Option<usize>,
        lookahead: usize,
    ) -> PyResult<Self> {
        let groups = groups.iter().map(DescribedGroup::group).collect::<PyResult<Vec<_>>>()?;
        let ((tensor, pipeline), (context, interleave)) = (ranks, decode_context);
        let ranks = Ranks::new(tensor, pipeline).with_decode_context(context, interleave);
        let geometry = engine::Geometry::new(&groups, ranks, chunk_tokens).or_raise()?;
        Ok(Self(geometry.with_lookahead(lookahead)))
    }

    #[getter]
    fn chunk_tokens(&self) -> usize {
        self.0.chunk_tokens()
    }
}

/// A store that is kept open for as long as this lives, and a value that uses it.
struct Bond<T> {
    value: Local<Mutex<T>>,
    _store: Store,
}

impl<T: Send> Bond<T> {
    fn new(store: &Store, value: T) -> Self {
        let value = Local::new(store.process(), value.into());
        Self { value, _store: store.clone() }
    }

    /// For work of microseconds. It keeps the GIL, which could take milliseconds to get back.
    fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> PyResult<R> {
        let _context = self.value.process().runtime.enter();
        Ok(work(&mut self.value.get()?.lock()))
    }

    /// For work that may wait or take long.
    fn detached<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> R + Send,
    ) -> PyResult<R> {
        py.detach(|| self.with(work))
    }
}
