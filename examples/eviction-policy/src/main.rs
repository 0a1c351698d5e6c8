//! Links an eviction policy in, and shows what a flood of other prompts leaves of a popular one.
#![forbid(unsafe_code)]

mod policy;

use kvrack::{Config, Namespace, Result, Wait};
use policy::FewestHits;

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kvrack.yaml");

#[tokio::main]
async fn main() -> Result<()> {
    let left = survivors(Config::load(Some(CONFIG.as_ref()))?).await?;
    println!("{left} of the popular prompt's 4 chunks outlived the flood");
    Ok(())
}

async fn survivors(config: Config) -> Result<usize> {
    // Each tier that names the policy gets one of its own.
    let builder = kvrack::builder(config).policy("fewest-hits", || Box::<FewestHits>::default());
    let manager = builder.open().await?;
    let namespace = Namespace::builder("example").chunk_tokens(1).build()?;
    let (popular, chunks) = (namespace.chain(&[0; 4])?, [[7; 4096]; 4]);

    manager.put(&popular, &chunks, Wait::ForRoom).await?;
    manager.lookup(&popular).await;
    for token in 1..=100 {
        manager.put(&namespace.chain(&[token; 4])?, &chunks, Wait::ForRoom).await?;
    }
    let left = manager.lookup(&popular).await.chunks();
    manager.close().await?;
    Ok(left)
}

#[tokio::test]
async fn a_popular_prompt_outlives_a_flood_that_lru_loses_it_to() -> Result<()> {
    let state = tempfile::tempdir()?;
    for (policy, left) in [("fewest-hits", 4), ("lru", 0)] {
        let variables = [
            ("KVRACK_STATE_DIR", state.path().as_os_str()),
            ("KVRACK_TIERS_0_EVICTION", policy.as_ref()),
        ];
        assert_eq!(survivors(Config::load_with(Some(CONFIG.as_ref()), variables)?).await?, left);
    }
    Ok(())
}
