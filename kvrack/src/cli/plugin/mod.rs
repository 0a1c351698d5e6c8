//! `kvrack plugin`: what loads, and whether it keeps the contract.

mod list;
mod loading;
mod test;

use kvrack_backend::Result;

use super::place::ConfigFile;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show the linked backends and the plugins, or why one does not load
    List(ConfigFile),
    /// Run the conformance suite on each tier of a config, or on one library
    Test(test::Args),
}

pub(super) async fn run(command: Command, json: bool) -> Result<()> {
    match command {
        Command::List(file) => list::run(&file, json).await,
        Command::Test(args) => test::run(args, json).await,
    }
}
