//! Rounds in which another program takes all the space that a tier has counted on.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::StorageFull, Write},
    path::Path,
    sync::Arc,
};

use kvrack::Manager;
use kvrack_tests::prompts::{self, CHUNKS};

use crate::{
    BACKENDS, Result, ensure, in_time,
    server::{Rig, tiers},
    traffic::{Checked, History, Traffic, pause},
    until,
    volume::{self, SIZE, Volume},
};

pub(crate) async fn run(rig: &Rig, rounds: u32) -> Result {
    let (image, root) = (rig.folder.join("image"), rig.folder.join("volume"));
    for backend in BACKENDS {
        let (mut troubled, mut checked) = (0, Checked::default());
        for number in 0..rounds {
            File::create(&image)?.set_len(SIZE as u64)?;
            volume::format(&image)?;
            let _volume = Volume::mount(&image, &root)?;
            let history = Arc::default();
            let met = round(rig, backend, &root, &history).await;
            troubled += u32::from(met.map_err(|it| format!("{backend}, round {number}: {it}"))?);
            checked.add(history.checked());
        }
        println!("{backend}: {rounds} rounds, of which {troubled} made the tier fail or evict");
        ensure(troubled > 0, "the tier never ran out of space; give more rounds")?;
        checked.report(backend)?;
    }
    Ok(())
}

/// Says whether the tier has felt the lack of space.
async fn round(rig: &Rig, backend: &str, root: &Path, history: &Arc<History>) -> Result<bool> {
    let (tiers, ballast) = (tiers(backend, &root.join("chunks")), root.join("ballast"));
    let (server, client) = rig.serve(&tiers).await?;
    for _ in 0..fastrand::u8(..20) {
        store_durably(&client, history).await?.ok_or("a store failed on an empty disk")?;
    }

    fill(&ballast)?;
    let traffic = Traffic::start(rig, history).await?;
    pause(800).await;
    traffic.stop().await?;
    let acknowledged = store_durably(&client, history).await?;
    let tier = client.status().await?.tiers.remove(1);
    server.kill("the server")?;

    fill(&ballast)?;
    let (server, client) = rig.serve(&tiers).await?;
    history.audit(&client, &acknowledged.into_iter().collect()).await?;
    let traffic = Traffic::start(rig, history).await?;
    pause(400).await;
    traffic.stop().await?;

    fs::remove_file(ballast)?;
    let mut acknowledged = None;
    until("the tier to take chunks again", async || {
        acknowledged = store_durably(&client, history).await?;
        Ok(acknowledged.is_some())
    })
    .await?;
    server.kill("the server")?;
    let (_server, client) = rig.serve(&tiers).await?;
    history.audit(&client, &acknowledged.into_iter().collect()).await?;
    Ok(tier.failed_writes + tier.evicted_chunks > 0)
}

/// A new prompt, if its store and a flush both succeed.
async fn store_durably(client: &Manager, history: &History) -> Result<Option<u32>> {
    let prompt = history.fresh();
    let stored = in_time("a store", prompts::store(client, prompt)).await?;
    let flushed = in_time("a flush", client.flush()).await?;
    Ok((stored == Ok(CHUNKS) && flushed.is_ok()).then_some(prompt))
}

/// Adds to `ballast` until not a block is free.
fn fill(ballast: &Path) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(ballast)?;
    // A sync frees what the file system had only set aside.
    for len in [1 << 20, 4096, 4096] {
        let zeros = vec![0; len];
        let error = std::iter::repeat_with(|| file.write_all(&zeros)).find_map(io::Result::err);
        error.filter(|error| error.kind() != StorageFull).map_or(Ok(()), Err)?;
        file.sync_all()?;
    }
    Ok(())
}
