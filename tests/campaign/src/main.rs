//! The parts of `scripts/campaign` that run `kvrack serve` and its clients. Each stops at the first
//! wrong byte, lost chunk, hang or leak.

mod crashes;
mod drive;
mod full;
mod server;
mod soak;
mod traffic;
mod volume;

use std::{
    error::Error,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    time::Duration,
};

use clap::{Parser, Subcommand};
use tokio::time::{sleep, timeout};

use crate::server::Rig;

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// What takes longer than this hangs.
const PATIENCE: Duration = Duration::from_secs(90);
/// Those that keep chunks in files of their own format.
const BACKENDS: [&str; 2] = ["disk", "mmap"];

#[derive(Parser)]
struct Args {
    /// The kvrack command
    kvrack: PathBuf,
    /// An empty folder to work in
    folder: PathBuf,
    #[command(subcommand)]
    part: Part,
}

#[derive(Subcommand)]
enum Part {
    /// Kill a server under load
    Kill { rounds: u32 },
    /// Cut the power of its drive. It mounts, so run it as root in a mount namespace
    Power { rounds: u32 },
    /// Fill its file system. It mounts too
    Full { rounds: u32 },
    /// Run it for long, over failing tiers
    Soak { seconds: u32 },
    /// Be one client of a soak
    Client,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Args { kvrack, folder, part } = Args::parse();
    let rig = Rig { kvrack, folder };
    let outcome = match part {
        Part::Kill { rounds } => crashes::kills(&rig, rounds).await,
        Part::Power { rounds } => crashes::power_cuts(&rig, rounds).await,
        Part::Full { rounds } => full::run(&rig, rounds).await,
        Part::Soak { seconds } => soak::run(&rig, seconds).await,
        Part::Client => soak::client(&rig).await,
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| 0.into())
}

fn ensure(holds: bool, otherwise: impl Into<String>) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into().into()) }
}

/// The outcome of `work`, unless it hangs.
async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> Result<T> {
    Ok(timeout(PATIENCE, work).await.map_err(|_| format!("waited {PATIENCE:?} for {what}"))?)
}

/// Asks until the answer is yes.
async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result {
    let asking = async {
        while !holds().await? {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    in_time(what, asking).await?
}

/// What a command line of the system prints, with `paths` after it.
fn tool(line: &str, paths: &[&Path]) -> Result<String> {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap_or_default()).args(words).args(paths).output();
    let output = output.map_err(|error| format!("cannot run {line}: {error}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure(output.status.success(), format!("{line}: {}", complaint.trim()))?;
    Ok(String::from_utf8(output.stdout)?)
}
