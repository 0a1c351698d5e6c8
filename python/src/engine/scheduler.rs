//! The scheduler's side of an engine. The methods are documented where they are implemented.

use std::time::Duration;

use kvrack_connector::engine::{
    self, Boundary, Handover, Hint, Input, Prompt, Report, Role, Supply,
};
use pyo3::prelude::*;

use super::describe::{Fields, Geometry, namespace};
use crate::{error::OrRaise, handle::WithStore, integers::Integers, store::Store};

/// Decides what each request loads and saves.
#[pyclass(frozen, module = "kvrack._native")]
pub(super) struct Scheduler(pub(super) WithStore<engine::Scheduler>);

/// A Python object with these attributes.
#[derive(FromPyObject)]
struct Described<'py> {
    tokens: Bound<'py, PyAny>,
    salt: Vec<u8>,
    adapter: String,
    inputs: Vec<(usize, usize, Option<Vec<u8>>)>,
    load: bool,
    store: bool,
    #[pyo3(default)]
    handover: Option<DescribedHandover>,
    /// `pin`, `unpin` or `prefetch`, and a pin's seconds.
    #[pyo3(default)]
    hint: Option<(String, u64)>,
}

/// The same. Only a decoder has a timeout.
#[derive(FromPyObject)]
struct DescribedHandover {
    tokens: usize,
    nonce: Option<Vec<u8>>,
    timeout_ms: Option<u64>,
}

impl Described<'_> {
    fn prompt(self) -> PyResult<Prompt> {
        let input = |(start, end, content)| Input { tokens: start..end, content };
        let mut prompt = Prompt::new(tokens(&self.tokens)?);
        (prompt.salt, prompt.adapter) = (self.salt, self.adapter);
        (prompt.load, prompt.store) = (self.load, self.store);
        prompt.inputs = self.inputs.into_iter().map(input).collect();
        prompt.handover = self.handover.map(|DescribedHandover { tokens, nonce, timeout_ms }| {
            let role = timeout_ms.map(Duration::from_millis).map_or(Role::Prefiller, Role::Decoder);
            Handover { role, tokens, nonce }
        });
        prompt.hint = self.hint.and_then(|(name, seconds)| match name.as_str() {
            "pin" => Some(Hint::Pin(Duration::from_secs(seconds))),
            "unpin" => Some(Hint::Unpin),
            "prefetch" => Some(Hint::Prefetch),
            _ => None,
        });
        Ok(prompt)
    }
}

fn tokens(object: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    Ok(Integers::of(object, "tokens")?.read().or_raise()?.into_owned())
}

/// A tier's name, whether it is RAM, whether it is shared, and the tokens that it supplies.
type Supplied = (String, bool, bool, usize);

fn supplied(Supply { tier, is_ram, is_shared, tokens, .. }: Supply) -> Supplied {
    (tier, is_ram, is_shared, tokens)
}

/// The fields of a [`Report`], or only its first two.
#[derive(FromPyObject)]
enum Reported {
    Full(u64, bool, usize, usize),
    Brief(u64, bool),
}

#[pymethods]
impl Scheduler {
    #[new]
    fn new(store: &Store, geometry: &Geometry, model: &str, fields: Fields) -> PyResult<Self> {
        let namespace = namespace(model, &fields);
        let (manager, runtime) = (store.0.manager()?, store.0.process().runtime.handle().clone());
        let scheduler = engine::Scheduler::new(manager, runtime, namespace, geometry.0.clone());
        Ok(Self(WithStore::new(&store.0, scheduler.or_raise()?)))
    }

    fn arrive(&self, id: &str, prompt: Option<Described<'_>>) -> PyResult<()> {
        let prompt = prompt.map(Described::prompt).transpose()?;
        self.0.with(|scheduler| scheduler.arrive(id, prompt))?.or_raise()
    }

    fn tokens(&self, id: &str) -> PyResult<Option<usize>> {
        self.0.with(|scheduler| scheduler.tokens(id))
    }

    fn extend(&self, id: &str, more: &Bound<'_, PyAny>) -> PyResult<()> {
        let more = tokens(more)?;
        self.0.with(|scheduler| scheduler.extend(id, &more))
    }

    fn matched(&self, py: Python<'_>, id: &str, computed: usize) -> PyResult<Option<usize>> {
        self.0.detached(py, |scheduler| scheduler.matched(id, computed))
    }

    fn shared_prefix(&self, id: &str) -> PyResult<usize> {
        self.0.with(|scheduler| scheduler.shared_prefix(id))
    }

    fn allocated(&self, id: &str, tokens: usize, tables: Vec<Vec<u32>>) -> PyResult<Vec<Supplied>> {
        let supplies = self.0.with(|scheduler| scheduler.allocated(id, tokens, &tables))?;
        Ok(supplies.or_raise()?.into_iter().map(supplied).collect())
    }

    fn is_due(&self, id: &str, computed: usize) -> PyResult<bool> {
        self.0.with(|scheduler| scheduler.is_due(id, computed))
    }

    fn save(&self, id: &str, computed: usize, tables: Vec<Vec<u32>>) -> PyResult<()> {
        self.0.with(|scheduler| scheduler.save(id, computed, &tables))?.or_raise()
    }

    fn save_states(&self, id: &str, boundaries: Vec<(usize, u32, usize)>) -> PyResult<()> {
        let boundary = |(group, block, tokens)| Boundary { group, block, tokens };
        let boundaries: Vec<_> = boundaries.into_iter().map(boundary).collect();
        self.0.with(|scheduler| scheduler.save_states(id, &boundaries))?.or_raise()
    }

    /// The pages to zero, each as its group and its block.
    fn hand_over(
        &self,
        id: &str,
        start: usize,
        end: usize,
        tables: Vec<Vec<u32>>,
    ) -> PyResult<Vec<(usize, u32)>> {
        let pages = self.0.with(|scheduler| scheduler.hand_over(id, start..end, &tables))?;
        Ok(pages.or_raise()?.into_iter().map(|page| (page.group, page.block)).collect())
    }

    fn has_handed_over(&self, id: &str) -> PyResult<bool> {
        self.0.with(|scheduler| scheduler.has_handed_over(id))
    }

    fn fingerprint(&self) -> PyResult<u64> {
        self.0.with(|scheduler| scheduler.fingerprint())
    }

    fn stop_storing(&self, id: &str) -> PyResult<()> {
        self.0.with(|scheduler| scheduler.stop_storing(id))
    }

    fn complete(&self, id: &str, prompt_tokens: u32, output_tokens: u32) -> PyResult<()> {
        self.0.with(|scheduler| {
            if let Some(request) = scheduler.completion(id, prompt_tokens, output_tokens) {
                scheduler.complete(request);
            }
        })
    }

    fn finish(&self, id: &str) -> PyResult<()> {
        self.0.with(|scheduler| scheduler.finish(id))
    }

    fn take_plan(&self) -> PyResult<Option<Vec<u8>>> {
        let plan = self.0.with(engine::Scheduler::take_plan)?;
        (!plan.is_empty()).then(|| plan.encode()).transpose().or_raise()
    }

    fn reported(&self, reports: Vec<Reported>) -> PyResult<Vec<Supplied>> {
        let reports = reports.into_iter().map(|reported| match reported {
            Reported::Full(job, complete, valid_blocks, shared_chunks) => {
                Report { job, complete, valid_blocks, shared_chunks }
            }
            Reported::Brief(job, complete) => {
                Report { job, complete, valid_blocks: 0, shared_chunks: 0 }
            }
        });
        self.0
            .with(|scheduler| reports.flat_map(|it| scheduler.reported(it)).map(supplied).collect())
    }

    fn take_pins(&self) -> PyResult<(Vec<u32>, Vec<u32>)> {
        self.0.with(engine::Scheduler::take_pins).map(|pins| (pins.hold, pins.release))
    }

    fn holds_blocks(&self) -> PyResult<bool> {
        self.0.with(|scheduler| scheduler.holds_blocks())
    }

    fn drop_unsent_saves(&self) -> PyResult<()> {
        self.0.with(engine::Scheduler::drop_unsent_saves)
    }

    fn release_saves(&self) -> PyResult<()> {
        self.0.with(engine::Scheduler::release_saves)
    }

    fn rename(&self, model: &str, fields: Fields) -> PyResult<()> {
        self.0.with(|scheduler| scheduler.rename(namespace(model, &fields)))?.or_raise()
    }
}
