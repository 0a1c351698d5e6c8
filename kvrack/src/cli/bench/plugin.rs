//! What stands between a manager and a backend: the plugin interface, and an audit.

use std::{path::Path, time::Duration};

use kvrack_backend::Result;
use kvrack_manager::Manager;
use serde_json::json;

use super::{
    args::{Args, MIB},
    driver::{Driver, WAYS, capacity, random_data},
    harness::{Costs, Row, Unit, ensure, paired, timed},
    setup::{config, disk_tier},
};

/// Long enough for the audit's thread to write a round's last lines, so that the round pays.
const SETTLING: Duration = Duration::from_millis(120);

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    // With nothing linked in, `disk` is the plugin.
    let plugin = Manager::builder(config(scratch, disk_tier("plugin"), capacity(args))?);
    let plugin = Driver::new(plugin.open().await?, MIB)?;
    let linked = Driver::open(args, scratch, disk_tier("linked"), MIB).await?;
    let [write, read, cpu] = compare(args, plugin, linked, async |driver, data| {
        let [write, read] = driver.round(data).await?;
        Ok([write.wall, read.wall, write.cpu + read.cpu])
    })
    .await?;
    let (speed, time) = (Unit::Throughput(args.data), Unit::Microseconds(args.data / MIB));
    let mut rows = vec![
        Row::new("plugin", WAYS[0], speed, "linked in", &write),
        Row::new("plugin", WAYS[1], speed, "linked in", &read),
        Row::new("plugin", "CPU time for a chunk, both ways", time, "linked in", &cpu),
    ];

    for (name, mut audited, plain) in [
        ("disk", disk_tier("audited"), disk_tier("plain")),
        ("cpu", json!({"type": "cpu"}), json!({"type": "cpu"})),
    ] {
        audited["audit"] =
            json!(std::path::absolute(scratch.join("audit.jsonl"))?.to_string_lossy());
        let audited = Driver::open(args, scratch, audited, MIB).await?;
        let plain = Driver::open(args, scratch, plain, MIB).await?;
        let [cpu] = compare(args, audited, plain, settled_round).await?;
        let work = format!("CPU time for a chunk, audited {name}");
        rows.push(Row::new("plugin", work, time, "no audit", &cpu));
    }
    Ok(rows)
}

/// Gives both tiers the same rounds, and closes them.
async fn compare<const N: usize>(
    args: &Args,
    mut ours: Driver,
    mut baseline: Driver,
    round: impl AsyncFn(&mut Driver, &mut [u8]) -> Result<[f64; N]>,
) -> Result<[Costs; N]> {
    let (mut data, mut same_data) = (random_data(args)?, random_data(args)?);
    let costs = paired(
        args.rounds,
        async || round(&mut ours, data.bytes_mut()?).await,
        async || round(&mut baseline, same_data.bytes_mut()?).await,
    )
    .await?;
    if let Some(audit) = ours.manager.status().await?.tiers.pop().and_then(|tier| tier.audit) {
        ensure(audit.lines > 0 && audit.lost_lines == 0, "every line in the audit")?;
    }
    ours.finish(data.bytes()?).await?;
    baseline.finish(data.bytes()?).await.map(|()| costs)
}

async fn settled_round(driver: &mut Driver, data: &mut [u8]) -> Result<[f64; 1]> {
    let settled = async {
        driver.round(data).await?;
        tokio::time::sleep(SETTLING).await;
        Ok(())
    };
    Ok([timed(settled).await?.1.cpu])
}
