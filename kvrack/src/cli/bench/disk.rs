//! A full `disk` tier through the manager: against raw I/O, and as a plugin against linked in.

use std::path::Path;

use kvrack_backend::Result;
use kvrack_manager::Manager;
use serde_json::json;

use super::{
    Args, MIB, config,
    driver::{Driver, WAYS, capacity, random_data},
    open,
    raw::RawFile,
    report::{Row, Unit},
    rounds::{Spent, paired, timed},
};

pub(super) async fn against_raw(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let (mut data, mut rows) = (random_data(args)?, Vec::new());

    for chunk_mib in [1, 32] {
        let tier = json!({"type": "disk", "options": {"path": format!("tier-{chunk_mib}")}});
        let mut ours = Driver::new(open(scratch, tier, capacity(args)).await?, chunk_mib * MIB)?;
        let mut file = RawFile::create(
            &scratch.join(format!("raw-{chunk_mib}")),
            data.bytes()?,
            chunk_mib * MIB,
        )?;
        for (checked, baseline) in [(false, "raw O_DIRECT"), (true, "raw, copied and summed")] {
            file.checked = checked;
            let raw = async || {
                let ((), write) = timed(async { file.write_and_flush() }).await?;
                let ((), read) = timed(async { file.read() }).await?;
                Ok([write.wall, read.wall])
            };
            let round = async || Ok(ours.round(data.bytes_mut()?).await?.map(|spent| spent.wall));
            for (way, costs) in WAYS.into_iter().zip(paired(args.rounds, round, raw).await?) {
                let work = format!("{way}, {chunk_mib} MiB chunks");
                rows.push(Row::new("disk", work, Unit::Throughput(args.data), baseline, &costs));
            }
        }
        ours.finish(data.bytes()?).await?;
    }
    Ok(rows)
}

pub(super) async fn as_plugin(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let tier = |path: &str| json!({"type": "disk", "options": {"path": path}});
    // With nothing linked in, `disk` is the plugin.
    let plugin = Manager::builder(config(scratch, tier("plugin"), capacity(args))?);
    let mut plugin = Driver::new(plugin.open().await?, MIB)?;
    let mut linked = Driver::new(open(scratch, tier("linked"), capacity(args)).await?, MIB)?;
    let (mut data, mut same_data) = (random_data(args)?, random_data(args)?);
    let costs = |[write, read]: [Spent; 2]| [write.wall, read.wall, write.cpu + read.cpu];
    let [write, read, cpu] = paired(
        args.rounds,
        async || plugin.round(data.bytes_mut()?).await.map(costs),
        async || linked.round(same_data.bytes_mut()?).await.map(costs),
    )
    .await?;
    plugin.finish(data.bytes()?).await?;
    linked.finish(data.bytes()?).await?;
    let row = |work, unit, costs| Row::new("plugin", work, unit, "linked in", costs);
    Ok(vec![
        row(WAYS[0], Unit::Throughput(args.data), &write),
        row(WAYS[1], Unit::Throughput(args.data), &read),
        row("CPU time for a chunk, both ways", Unit::Microseconds(args.data / MIB), &cpu),
    ])
}
