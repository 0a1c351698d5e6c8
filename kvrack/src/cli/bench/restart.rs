//! Opening a `disk` tier with many chunks, until they can be looked up.

use std::{fs, path::Path};

use kvrack_backend::{ALIGNMENT, Result};

use super::{
    args::Args,
    harness::{Costs, Row, Unit, ensure, timed},
    lookup::Cache,
    setup::{disk_tier, open},
};

const SECONDS_A_MILLION: f64 = 3.0;

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let entries = args.entries as usize;
    let reopen = || open(scratch, disk_tier("tier"), entries * ALIGNMENT * 3 / 2);
    let first = reopen().await?;
    Cache::store(first.clone(), entries).await?;
    let stored = first.status().await?.tiers[0].chunks;
    first.close().await?;
    drop(first);

    let mut costs = Costs::default();
    for _ in 0..args.rounds {
        drop_from_page_cache(&scratch.join("tier"))?;
        let (manager, spent) = timed(reopen()).await?;
        ensure(manager.status().await?.tiers[0].chunks == stored, "every chunk to be found")?;
        manager.close().await?;
        costs.0.push((spent.wall, SECONDS_A_MILLION * stored as f64 / 1e6));
    }
    let work = format!("ready with {stored} chunks on disk");
    Ok(vec![Row::new("restart", work, Unit::Plain("s"), "the budget", &costs)])
}

fn drop_from_page_cache(folder: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let file = fs::File::open(entry?.path())?;
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    }
    Ok(())
}
