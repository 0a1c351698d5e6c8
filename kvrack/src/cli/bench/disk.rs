//! A full `disk` tier through the manager, against raw I/O.

use std::path::Path;

use kvrack_backend::Result;

use super::{
    args::{Args, MIB},
    driver::{Driver, WAYS, random_data},
    harness::{Row, Unit, paired, seconds},
    raw::RawFile,
    setup::disk_tier,
};

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let (mut data, mut rows) = (random_data(args)?, Vec::new());

    for chunk_mib in [1, 32] {
        let tier = disk_tier(&format!("tier-{chunk_mib}"));
        let mut ours = Driver::open(args, scratch, tier, chunk_mib * MIB).await?;
        let mut file = RawFile::create(
            &scratch.join(format!("raw-{chunk_mib}")),
            data.bytes()?,
            chunk_mib * MIB,
        )?;
        for (checked, baseline) in [(false, "raw O_DIRECT"), (true, "raw, copied and summed")] {
            file.checked = checked;
            let raw = async || {
                let write = seconds(async { file.write_and_flush() }).await?;
                Ok([write, seconds(async { file.read() }).await?])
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
