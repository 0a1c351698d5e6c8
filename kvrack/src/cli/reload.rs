//! `kvrack reload`: has a running server apply its config again, or start its own replacement.

use std::fmt;

use kvrack_backend::Result;
use kvrack_server::Reloaded;
use serde::Serialize;

use super::{output, place::Place, progress::Progress};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Have the server run its own command again, and let that process take over
    #[arg(long)]
    upgrade: bool,
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Report {
    Reloaded(Reloaded),
    Upgraded { pid: u32, version: String },
}

pub(super) async fn run(Args { upgrade, place }: Args, json: bool) -> Result<()> {
    let socket = place.socket()?;
    let progress = Progress::new("reloading");
    let report = if upgrade {
        let pid = kvrack_server::upgrade(&socket).await?;
        Report::Upgraded { pid, version: kvrack_server::inspect(&socket).await?.server.version }
    } else {
        Report::Reloaded(kvrack_server::reload(&socket).await?)
    };
    drop(progress);
    output::report(&report, json)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Reloaded { config, added, removed, changed, kept_chunks, pause_seconds, .. } =
            match self {
                Self::Reloaded(reloaded) => reloaded,
                Self::Upgraded { pid, version } => {
                    return writeln!(
                        f,
                        "Process {pid} has taken over, with kvrack {}.",
                        output::plain(version)
                    );
                }
            };
        writeln!(f, "Reloaded {}.", output::plain(config))?;
        for (verb, names) in [("Added", added), ("Removed", removed), ("Changed", changed)] {
            names.iter().try_for_each(|name| writeln!(f, "{verb} tier {name:?}."))?;
        }
        if [added, removed, changed].iter().all(|names| names.is_empty()) {
            writeln!(f, "No tier has changed.")?;
        }
        let (chunks, millis) = (output::count(*kept_chunks), pause_seconds * 1e3);
        writeln!(f, "Chunks kept in RAM: {chunks}. Clients waited {millis:.0} ms.")
    }
}
