//! A `disk` and a `cpu` tier with an audit, against the same without.

use std::{path::Path, time::Duration};

use kvrack_backend::Result;
use serde_json::{Value, json};

use super::{
    Args, MIB,
    driver::{Driver, capacity, random_data},
    ensure, open,
    report::{Row, Unit},
    rounds::{paired, timed},
};

/// Long enough for the audit's thread to write a round's last lines, so that the round pays.
const SETTLING: Duration = Duration::from_millis(120);

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let disk = |path: &str| json!({"type": "disk", "options": {"path": path}});
    let cpu = || json!({"type": "cpu"});
    Ok(vec![
        compare(args, scratch, "disk", [disk("audited"), disk("plain")]).await?,
        compare(args, scratch, "cpu", [cpu(), cpu()]).await?,
    ])
}

async fn compare(args: &Args, scratch: &Path, name: &str, tiers: [Value; 2]) -> Result<Row> {
    let [mut audited, plain] = tiers;
    audited["audit"] = json!(std::path::absolute(scratch.join("audit.jsonl"))?.to_string_lossy());
    let manager = open(scratch, audited, capacity(args)).await?;
    let mut audited = Driver::new(manager.clone(), MIB)?;
    let mut plain = Driver::new(open(scratch, plain, capacity(args)).await?, MIB)?;
    let (mut data, mut same_data) = (random_data(args)?, random_data(args)?);
    let [costs] = paired(
        args.rounds,
        async || round(&mut audited, data.bytes_mut()?).await,
        async || round(&mut plain, same_data.bytes_mut()?).await,
    )
    .await?;
    let audit = manager.status().await?.tiers.pop().and_then(|tier| tier.audit);
    ensure(audit.is_some_and(|it| it.lines > 0 && it.lost_lines == 0), "every line in the audit")?;
    audited.finish(data.bytes()?).await?;
    plain.finish(data.bytes()?).await?;
    let work = format!("CPU time for a chunk, audited {name}");
    Ok(Row::new("plugin", work, Unit::Microseconds(args.data / MIB), "no audit", &costs))
}

async fn round(driver: &mut Driver, data: &mut [u8]) -> Result<[f64; 1]> {
    let settled = async {
        driver.round(data).await?;
        tokio::time::sleep(SETTLING).await;
        Ok(())
    };
    Ok([timed(settled).await?.1.cpu])
}
