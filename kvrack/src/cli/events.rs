//! `kvrack events`: what a running server holds, and then each store and removal.

use kvrack_backend::Result;
use kvrack_manager::service::{Notice, Placement};
use kvrack_server::Follower;

use super::{output, place::Place};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print only the changes from now on
    #[arg(long)]
    no_snapshot: bool,
    /// Print only the snapshot, and exit
    #[arg(long, conflicts_with = "no_snapshot")]
    no_follow: bool,
    #[command(flatten)]
    place: Place,
}

pub(super) async fn run(args: Args, json: bool) -> Result<()> {
    let mut follower = Follower::connect(&args.place.socket()?, !args.no_snapshot).await?;
    let mut still_to_list = 0;
    loop {
        let mut lines = String::new();
        for notice in follower.next().await? {
            match notice {
                Notice::Snapshot { chunks, .. } => still_to_list = chunks,
                _ => still_to_list = still_to_list.saturating_sub(1),
            }
            lines += &if json { output::json_line(&notice)? } else { text(&notice) };
            lines.push('\n');
        }
        if !output::offer(&lines)? || (args.no_follow && still_to_list == 0) {
            return Ok(());
        }
    }
}

fn text(notice: &Notice) -> String {
    let show = |Placement { tier, key, bytes }: &Placement| {
        format!("{key} {bytes} {}", output::plain(tier))
    };
    match notice {
        Notice::Snapshot { sequence, chunks } => format!("{sequence} snapshot of {chunks} chunks"),
        Notice::Held(chunk) => format!("- held {}", show(chunk)),
        Notice::Stored { sequence, chunk } => format!("{sequence} stored {}", show(chunk)),
        Notice::Removed { sequence, chunk, reason } => {
            format!("{sequence} removed {} ({})", show(chunk), output::plain(reason))
        }
        Notice::Lost { sequence, count } => format!("{sequence} lost {count} events"),
    }
}
