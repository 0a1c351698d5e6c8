//! `kvrack plugin`: what loads, and whether it keeps the contract.

mod list;
mod test;

use std::{thread, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::sync::oneshot;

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

/// Runs a plugin's code on a thread that is left behind if it hangs.
async fn loading<T: Send + 'static>(
    deadline: Duration,
    load: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, loaded) = oneshot::channel();
    thread::Builder::new().spawn(move || drop(sender.send(load())))?;
    let loaded = tokio::time::timeout(deadline, loaded).await.ok().and_then(Result::ok);
    loaded.unwrap_or_else(|| {
        let problem = format!(
            "a plugin did not load and describe itself within {deadline:?}; report this to its \
             author"
        );
        Err(Error::new(ErrorKind::Timeout, problem))
    })
}
