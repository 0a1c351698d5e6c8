//! Rounds in which a server under load ends abruptly, and the next one must have all that was flushed.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use crate::{
    BACKENDS, Result,
    drive::Drive,
    ensure,
    server::{CAPACITY, Process, Rig, tiers, usage},
    traffic::{History, Traffic, pause},
    until,
    volume::{self, Volume},
};

pub(crate) async fn kills(rig: &Rig, rounds: u32) -> Result {
    for backend in BACKENDS {
        let (folder, mut store) = (rig.folder.join(backend), Store::new(rig, backend));
        for _ in 0..rounds {
            let (server, traffic) = store.run(&folder).await?;
            server.kill("the server")?;
            traffic.stop().await?;
            store.promise();
        }
        store.conclude(&folder).await?;
    }
    Ok(())
}

pub(crate) async fn power_cuts(rig: &Rig, rounds: u32) -> Result {
    for backend in BACKENDS {
        let (drive, mut store) = (Drive::new(rig.folder.join("drive"))?, Store::new(rig, backend));
        let (root, folder) = (rig.folder.join("volume"), rig.folder.join("volume/new/chunks"));
        volume::format(drive.path())?;
        for _ in 0..rounds {
            let volume = Volume::boot(drive.path(), &root)?;
            let (server, traffic) = store.run(&folder).await?;
            store.promise();
            drive.cut_power().await?;
            server.kill("the server")?;
            traffic.stop().await?;
            // These were acknowledged too late to count.
            store.history.take_flushed();
            drop(volume);
            drive.restore_power();
        }
        let _volume = Volume::boot(drive.path(), &root)?;
        store.conclude(&folder).await?;
        let [kept, dropped, torn] = drive.fates();
        println!(
            "{backend}: of the unsynced writes, {kept} were kept, {dropped} dropped, {torn} torn"
        );
        ensure(dropped > 0 && torn > 0, "no cut met a write; give more rounds")?;
    }
    Ok(())
}

/// One store, through its servers.
struct Store<'a> {
    rig: &'a Rig,
    backend: &'a str,
    history: Arc<History>,
    promised: BTreeSet<u32>,
    crashes: u32,
}

impl<'a> Store<'a> {
    fn new(rig: &'a Rig, backend: &'a str) -> Self {
        let (history, promised, crashes) = Default::default();
        Self { rig, backend, history, promised, crashes }
    }

    /// Restarts, and returns at a random moment under load.
    async fn run(&mut self, folder: &Path) -> Result<(Process, Traffic)> {
        let server = self.restart(folder).await?;
        let traffic = Traffic::start(self.rig, &self.history).await?;
        pause(400).await;
        self.crashes += 1;
        Ok((server, traffic))
    }

    /// From now on, what has been flushed so far must survive.
    fn promise(&mut self) {
        self.promised.extend(self.history.take_flushed());
    }

    async fn restart(&mut self, folder: &Path) -> Result<Process> {
        let tiers = tiers(self.backend, folder);
        let audited: Result<_> = async {
            if fastrand::u8(..4) == 0 {
                let recovering = self.rig.launch(&tiers)?;
                pause(60).await;
                recovering.kill("a recovering server")?;
            }
            let (server, client) = self.rig.serve(&tiers).await?;
            self.history.audit(&client, &self.promised).await?;
            // The last server may have had a larger capacity.
            until("the files to fit the capacity", async || {
                Ok(usage(folder).is_ok_and(|it| it <= CAPACITY))
            })
            .await?;
            Ok(server)
        }
        .await;
        Ok(audited
            .map_err(|error| format!("after crash {}, with {}: {error}", self.crashes, tiers[1]))?)
    }

    async fn conclude(&mut self, folder: &Path) -> Result {
        self.restart(folder).await?;
        let Self { backend, crashes, promised, history, .. } = self;
        println!("{backend}: {crashes} crashes, {} prompts flushed", promised.len());
        history.checked().report(backend)
    }
}
