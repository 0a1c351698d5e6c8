//! `kvrack verify`: reads every stored chunk against its checksum.

use std::fmt;

use kvrack_backend::{Result, show_size};
use kvrack_manager::{Manager, Verified};
use serde::Serialize;

use super::{
    interrupt::Interrupt,
    outcome::{damaged, gravest},
    output::{self, count},
    place::Place,
    progress::{self, Progress},
    table::Table,
};

#[derive(Serialize)]
struct Report {
    chunks: u64,
    bad_chunks: u64,
    tiers: Vec<Verified>,
}

/// The server at `--socket`, or the one that runs the config, or else the config's own tiers. If no
/// config is named, any server at the default socket is meant, as it is for `status`.
async fn open(place: Place) -> Result<Manager> {
    if place.names_socket() {
        return crate::connect(place.socket()?).await;
    }
    let config = place.config()?;
    let server = match config.file {
        Some(_) => kvrack_server::connect_if_serving(&config).await,
        None => crate::connect(config.socket()).await.ok(),
    };
    match server {
        Some(server) => Ok(server),
        None => progress::open(crate::builder(config)).await,
    }
}

pub(super) async fn run(place: Place, json: bool) -> Result<()> {
    let manager = open(place).await?;
    let mut interrupt = Interrupt::listen()?;
    let mut progress = Progress::new("verifying");
    let verify = manager.verify(move |done, total| progress.count_chunks(done, total));
    let verified = interrupt.unless(verify).await;
    let closed = manager.close().await;

    let tiers = verified?;
    let report = Report {
        chunks: tiers.iter().map(|tier| tier.chunks).sum(),
        bad_chunks: tiers.iter().map(|tier| tier.damaged + tier.missing + tier.unreadable).sum(),
        tiers,
    };
    output::report(&report, json)?;
    let checked = match report.bad_chunks {
        0 => Ok(()),
        bad => {
            Err(damaged(format!("bad chunks: {}; if more appear, check the device", count(bad))))
        }
    };
    gravest([checked, closed])
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table =
            Table::new(&["tier"], &["chunks", "read", "damaged", "missing", "unreadable"]);
        for tier in &self.tiers {
            table.row([
                tier.name.clone(),
                count(tier.chunks),
                show_size(tier.bytes),
                count(tier.damaged),
                count(tier.missing),
                count(tier.unreadable),
            ]);
        }
        if self.tiers.is_empty() {
            return writeln!(f, "There is nothing to verify: a cpu tier keeps no checksums.");
        }
        table.fmt(f)
    }
}
