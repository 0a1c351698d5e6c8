//! `kvrack resize`: changes the capacity of a running server's tier.

use std::fmt;

use kvrack_backend::{Error, ErrorKind, Result, parse_size, show_size};
use kvrack_manager::Resized;
use serde::Serialize;

use super::{output, place::Place, progress::Progress};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The tier's name, as `kvrack status` shows it
    tier: String,
    /// Its new capacity, such as 4GiB
    #[arg(value_parser = parse_size)]
    size: u64,
    /// The longest to wait. The server finishes the rest by itself
    #[arg(long, value_name = "TIME", default_value = "90s")]
    timeout: humantime::Duration,
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    resized: Resized,
    socket: String,
}

pub(super) async fn run(Args { tier, size, timeout, place }: Args, json: bool) -> Result<()> {
    let socket = place.socket()?;
    let manager = crate::connect(&socket).await?;
    let resized = {
        let _progress = Progress::new("resizing");
        manager.resize(&tier, size, timeout.into()).await?
    };
    let report = Report { resized, socket: socket.display().to_string() };
    output::report(&report, json)?;
    output::note("the config still decides the capacity at the next start or reload");
    match report.resized.complete {
        true => Ok(()),
        false => Err(Error::new(
            ErrorKind::Timeout,
            format!("not done after {timeout}: {}", what_is_left(&report.resized)),
        )),
    }
}

fn what_is_left(&Resized { excess_bytes, retiring_bytes, .. }: &Resized) -> String {
    let held = [
        (excess_bytes, "of chunks is leased or not yet evicted"),
        (retiring_bytes, "of the pool is in segments that a client or a backend still holds"),
    ];
    let held = held.iter().filter(|(bytes, _)| *bytes > 0);
    let held: Vec<_> = held.map(|(bytes, what)| format!("{} {what}", show_size(*bytes))).collect();
    match held.is_empty() {
        true => "the server is still at it, and `kvrack status` shows how it ends".into(),
        false => format!("{}; the server frees that when it is let go", held.join(", and ")),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Resized { tier, previous_bytes, capacity_bytes, .. } = &self.resized;
        let verb = if self.resized.complete { "Resized" } else { "Resizing" };
        let [from, to] = [*previous_bytes, *capacity_bytes].map(show_size);
        write!(f, "{verb} tier {tier:?} from {from} to {to}")?;
        match self.resized.evicted_chunks {
            0 => writeln!(f, "."),
            1 => writeln!(f, ", which evicted 1 chunk."),
            chunks => writeln!(f, ", which evicted {} chunks.", output::count(chunks)),
        }
    }
}
