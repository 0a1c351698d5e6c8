//! `kvrack.Store`, and the ways to get one.

use std::{path::PathBuf, time::Duration};

use kvrack::{Namespace, Scope};
use pyo3::{
    prelude::*,
    types::{PyString, PyTuple},
};

use crate::{
    cache::Cache,
    config,
    error::{Error, InputError, OrRaise, type_name},
    handle::Handle,
    integers::{natural, whole},
    pages::Pages,
    process::Process,
};

/// Opens the tiers of a config, and returns once they have recovered what they hold.
///
/// `config` is the path of a YAML or TOML file, or a dict of the same shape. Without it, the config
/// is the one that the `kvrack` command would take.
#[pyfunction]
#[pyo3(signature = (config=None))]
pub(crate) fn open(py: Python<'_>, config: Option<&Bound<'_, PyAny>>) -> PyResult<Store> {
    let process = Process::current(py)?;
    let builder = kvrack::builder(config::read(py, config)?);
    Ok(Store(Handle::new(process, process.wait(py, builder.open())?)))
}

/// Joins the server at `socket`, or at the default socket.
#[pyfunction]
#[pyo3(signature = (socket=None))]
pub(crate) fn connect(py: Python<'_>, socket: Option<PathBuf>) -> PyResult<Store> {
    let process = Process::current(py)?;
    let socket = socket.unwrap_or_else(kvrack::default_socket);
    Ok(Store(Handle::new(process, process.wait(py, kvrack::connect(socket))?)))
}

/// Chunks on some tiers, in this process or behind a server. Threads may share it.
#[pyclass(frozen, module = "kvrack")]
pub(crate) struct Store(pub(crate) Handle);

#[pymethods]
impl Store {
    /// The chunks of one model. Caches that differ in any argument share none.
    #[pyo3(signature = (
        model, *, chunk_tokens=256, revision=None, dtype=None, layout=None, adapter=None, salt=None,
        pages=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn cache(
        &self,
        py: Python<'_>,
        model: &str,
        #[pyo3(from_py_with = whole)] chunk_tokens: i64,
        revision: Option<&str>,
        dtype: Option<&str>,
        layout: Option<&str>,
        adapter: Option<&str>,
        salt: Option<&Bound<'_, PyAny>>,
        pages: Option<Py<Pages>>,
    ) -> PyResult<Cache> {
        self.0.manager()?;
        let chunk_tokens = natural(chunk_tokens, "chunk_tokens")?;
        let pages = pages.map(|pages| Pages::chunked(py, pages, chunk_tokens)).transpose()?;
        let namespace = Namespace::builder(model)
            .chunk_tokens(chunk_tokens)
            .revision(revision.unwrap_or_default())
            .dtype(dtype.unwrap_or_default())
            .layout(layout.unwrap_or_default())
            .adapter(adapter.unwrap_or_default())
            .salt(salt.map(salt_bytes).transpose()?.unwrap_or_default())
            .field("pages", pages.as_ref().map_or("", |pages| &pages.name));
        Ok(Cache::new(self.0.clone(), namespace.build().or_raise()?, pages))
    }

    /// Waits until all that was put before is written, and durable on persistent tiers.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.0.process().wait(py, self.0.manager()?.flush())
    }

    /// Drops chunks for good: those of one model, those of one salt, or with neither all of them.
    /// Shared tiers keep theirs for other hosts unless `shared` is true.
    #[pyo3(
        signature = (*, model=None, salt=None, shared=false),
        text_signature = "($self, *, model=..., salt=..., shared=False)"
    )]
    fn clear<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = not_none)] model: Option<Bound<'py, PyAny>>,
        #[pyo3(from_py_with = not_none)] salt: Option<Bound<'py, PyAny>>,
        shared: bool,
    ) -> PyResult<()> {
        let scope = match (model, salt) {
            (None, None) => Scope::All,
            (Some(model), None) => Scope::Model(model.extract()?),
            (None, Some(salt)) => Scope::Tenant(salt_bytes(&salt)?),
            (Some(_), Some(_)) => return Err(InputError::new_err("give model or salt, not both")),
        };
        match shared {
            true => self.0.process().wait(py, self.0.manager()?.clear_shared(scope)),
            false => self.0.process().wait(py, self.0.manager()?.clear(scope)),
        }
    }

    /// Changes the capacity of the tier with this name, to a number of bytes or a size such as
    /// "4GiB". It waits `timeout` seconds at most, and gives a dict that says how far it has got.
    #[pyo3(signature = (tier, capacity, *, timeout=90.0))]
    fn resize<'py>(
        &self,
        py: Python<'py>,
        tier: &str,
        capacity: &Bound<'py, PyAny>,
        timeout: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let capacity = match capacity.cast::<PyString>() {
            Ok(size) => {
                let size = kvrack::backend::parse_size(&size.to_cow()?);
                size.map_err(|error| InputError::new_err(format!("capacity: {error}")))?
            }
            Err(_) => natural(whole(capacity)?, "capacity")? as u64,
        };
        let timeout = Duration::try_from_secs_f64(timeout).map_err(|_| {
            InputError::new_err(format!("timeout is {timeout}; give 0 or more seconds"))
        })?;
        let resized =
            self.0.process().wait(py, self.0.manager()?.resize(tier, capacity, timeout))?;
        from_json(py, serde_json::to_string(&resized))
    }

    /// The counters now, as a dict.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let status = self.0.process().wait(py, self.0.manager()?.status())?;
        from_json(py, serde_json::to_string(&status))
    }

    /// Flushes and closes the tiers, or leaves the server. It does nothing the second time, or in
    /// a forked child.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        this.get().0.manager().map(|_| this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> &'static str {
        if self.0.manager().is_ok() { "<kvrack.Store>" } else { "<kvrack.Store, closed>" }
    }
}

fn from_json(py: Python<'_>, json: serde_json::Result<String>) -> PyResult<Bound<'_, PyAny>> {
    let json = json.map_err(|error| Error::new_err(error.to_string()))?;
    py.import("json")?.call_method1("loads", (json,))
}

/// A tenant that happens to be `None` must not clear everyone's chunks.
fn not_none<'py>(scope: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let advice =
        "None names nothing; give salt=\"\" for chunks without one, or no argument for all";
    (!scope.is_none()).then(|| Some(scope.clone())).ok_or_else(|| InputError::new_err(advice))
}

fn salt_bytes(salt: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    if let Ok(text) = salt.cast::<PyString>() {
        // JSON can carry half a surrogate pair, and vLLM takes that as a salt.
        return text.call_method1("encode", ("utf-8", "surrogatepass"))?.extract();
    }
    salt.extract().map(<[u8]>::to_vec).map_err(|_| {
        InputError::new_err(format!("salt is of type {}; give str or bytes", type_name(salt)))
    })
}
