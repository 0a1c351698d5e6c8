use kvrack::{
    Config,
    backend::serde_json::json,
    mock::{Fault, Mock, Op},
};
use tempfile::TempDir;

use super::*;

const PROMPT: &[u32] = &[1, 2, 3];

/// A cache whose only tier is the mock. The test keeps a clone, through which it steers that.
async fn cache_on(mock: &Mock) -> Result<(Manager, TempDir)> {
    let state = tempfile::tempdir()?;
    let config = Config::from_value(json!({
        "state_dir": state.path(),
        "pool": {"staging": "16MiB"},
        "tiers": [{"type": "storage", "capacity": "1MiB"}],
    }))?;
    Ok((kvrack::builder(config).backend(mock.clone()).open().await?, state))
}

#[tokio::test]
async fn a_prefill_does_not_wait_for_its_writes() -> Result<()> {
    let mock = Mock::new("storage");
    let (cache, _state) = cache_on(&mock).await?;
    let gate = mock.gate(Op::Put);
    assert_eq!(prefill(&cache, PROMPT).await?.computed, 3);
    gate.arrived(1).await;
    assert!(mock.keys().is_empty());

    gate.open();
    cache.flush().await?;
    assert_eq!(mock.keys().len(), 3);
    assert_eq!(prefill(&cache, PROMPT).await?.computed, 0);
    cache.close().await
}

#[tokio::test]
async fn damaged_chunks_are_computed_again() -> Result<()> {
    let mock = Mock::new("storage");
    let (cache, _state) = cache_on(&mock).await?;
    let cold = prefill(&cache, PROMPT).await?;
    cache.flush().await?;

    mock.fail(Op::Get, Fault::Damage);
    assert_eq!(prefill(&cache, PROMPT).await?, cold);
    assert!(mock.count(Op::Get) > 0);
    cache.close().await
}
