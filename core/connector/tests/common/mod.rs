//! Managers, chains and memory for the tests.

use kvrack_connector::{Layout, PagedMemory};
use kvrack_manager::{Chain, Config, Manager, Namespace};
use kvrack_mock::Mock;
use serde_json::{Value, json};

pub(crate) fn cpu() -> Value {
    json!({"tiers": [{"type": "cpu", "capacity": "64MiB"}]})
}

pub(crate) async fn open(config: Value, mock: Option<&Mock>) -> Manager {
    let builder =
        Manager::builder(Config::from_value(config).unwrap()).backend(kvrack_cpu::CpuFactory);
    mock.cloned()
        .into_iter()
        .fold(builder, |builder, mock| builder.backend(mock))
        .open()
        .await
        .unwrap()
}

pub(crate) fn chain(model: &str, chunks: usize) -> Chain {
    Namespace::builder(model).chunk_tokens(1).build().unwrap().chain(&vec![1; chunks]).unwrap()
}

/// Allocations of random bytes, with a few to spare at the end as a guard.
pub(crate) fn noise(layout: &Layout, seed: u64) -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut allocations = vec![vec![0; layout.allocation_bytes() + 64]; layout.allocations()];
    allocations.iter_mut().for_each(|bytes| rng.fill(bytes));
    allocations
}

pub(crate) fn bind<'a>(layout: &Layout, allocations: &'a mut [Vec<u8>]) -> PagedMemory<'a> {
    PagedMemory::new(layout, allocations.iter_mut().map(Vec::as_mut_slice)).unwrap()
}
