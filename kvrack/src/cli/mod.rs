//! The command line: arguments in, an exit status out.

mod bench;
mod check;
mod clear;
mod completions;
mod escape;
mod events;
mod explain;
mod import;
mod interrupt;
mod logs;
mod migrate;
mod outcome;
mod output;
mod pin;
mod place;
mod plan;
mod plugin;
mod prefetch;
mod progress;
mod prompt;
mod reload;
mod replay;
mod resize;
mod serve;
mod status;
mod systemd;
mod table;
mod trace;
mod verify;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use kvrack_backend::Result;

use self::{
    outcome::{MISTAKE, damaged, exit_status, gravest},
    progress::open,
};

/// Keeps the KV cache of LLMs in RAM, on disk and wherever a plugin puts it.
#[derive(Parser)]
#[command(name = "kvrack", version, arg_required_else_help = true)]
#[command(after_help = "Exit status: 0 for success, 1 for a failed run or check, \
                        2 for a mistake in the arguments, the config or the trace.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the cache that every engine on this host shares
    Serve(serve::Args),
    /// Show a running server's tiers, pool and clients
    Status(place::Place),
    /// Print what a running server holds, and then each store and removal
    Events(events::Args),
    /// Drop a running server's chunks: all, one model's or one tenant's
    Clear(clear::Args),
    /// Keep a prompt's chunks from eviction
    Pin(pin::PinArgs),
    /// End a prompt's pin
    Unpin(pin::UnpinArgs),
    /// Bring a prompt's chunks into RAM
    Prefetch(prefetch::Args),
    /// Say how far a prompt is cached, and why no further
    Explain(explain::Args),
    /// Change the capacity of a running server's tier
    Resize(resize::Args),
    /// Have a running server apply its changed config, or its upgraded program
    Reload(reload::Args),
    /// Run a trace through the real tiers and check every byte
    Replay(replay::Args),
    /// Show a trace's hit ratio by capacity and eviction policy
    Plan(plan::Args),
    /// Validate a config and show it resolved
    Check(check::Args),
    /// Print the config that matches an LMCache one
    ImportLmcache(import::Args),
    /// Read every stored chunk, and drop those that are damaged
    Verify(place::Place),
    /// Encrypt the stored chunks with the first key, or erase those that no key opens
    Migrate(migrate::Args),
    /// List the backends and plugins, or hold them to their contract
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Measure speed beside a baseline
    Bench(bench::Args),
    /// Print a shell's completions for this command
    Completions(completions::Args),
}

/// Runs the command with these arguments, of which the first is its own name, and gives its exit
/// status.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() => {
            mistake.to_string().lines().for_each(output::note);
            return MISTAKE;
        }
        Err(help) => return exit_status(output::print(&help.to_string())),
    };
    let status = exit_status(run(cli));
    logs::flush();
    status
}

fn run(Cli { command, json }: Cli) -> Result<()> {
    logs::start(matches!(command, Command::Serve(_)))?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(args, json).await,
            Command::Status(place) => status::run(place, json).await,
            Command::Events(args) => events::run(args, json).await,
            Command::Clear(args) => clear::run(args, json).await,
            Command::Pin(args) => pin::pin(args, json).await,
            Command::Unpin(args) => pin::unpin(args, json).await,
            Command::Prefetch(args) => prefetch::run(args, json).await,
            Command::Explain(args) => explain::run(args, json).await,
            Command::Resize(args) => resize::run(args, json).await,
            Command::Reload(args) => reload::run(args, json).await,
            Command::Replay(args) => replay::run(args, json).await,
            Command::Plan(args) => plan::run(&args, json),
            Command::Check(args) => check::run(args, json).await,
            Command::ImportLmcache(args) => import::run(&args, json),
            Command::Verify(place) => verify::run(place, json).await,
            Command::Migrate(args) => migrate::run(args, json).await,
            Command::Plugin(command) => plugin::run(command, json).await,
            Command::Bench(args) => bench::run(args, json).await,
            Command::Completions(args) => completions::run(&args, Cli::command()),
        }
    });
    // A backend that hangs must not keep the command from ending.
    runtime.shutdown_background();
    result
}
