//! `kvrack migrate`: encrypts what this host's stores hold with the first key, or erases it.

use std::fmt;

use kvrack_backend::Result;
use kvrack_manager::Migrated;
use serde::Serialize;

use super::{
    interrupt::Interrupt,
    output::{self, count},
    place::ConfigFile,
    progress::Progress,
    table::Table,
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Convert nothing, and erase the chunks that the config cannot read
    #[arg(long)]
    clear: bool,
    #[command(flatten)]
    file: ConfigFile,
}

#[derive(Serialize)]
struct Report {
    tiers: Vec<Migrated>,
}

pub(super) async fn run(Args { clear, file }: Args, json: bool) -> Result<()> {
    let (mut interrupt, mut progress) = (Interrupt::listen()?, Progress::new("migrating"));
    let migrate = crate::builder(file.load()?).migrate(clear, move |done, total| {
        progress.count_chunks(done, total);
    });
    output::report(&Report { tiers: interrupt.unless(migrate).await? }, json)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tiers.is_empty() {
            return writeln!(
                f,
                "There is nothing to migrate: no tier is a store of this host's own."
            );
        }
        let mut table = Table::new(&["tier"], &["converted", "erased", "kept"]);
        for tier in &self.tiers {
            let [converted, erased, kept] =
                [tier.converted_chunks, tier.erased_chunks, tier.kept_chunks].map(count);
            table.row([tier.name.clone(), converted, erased, kept]);
        }
        table.fmt(f)
    }
}
