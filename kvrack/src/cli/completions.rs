//! `kvrack completions`: a script that teaches a shell the commands and their flags.

use clap_complete::Shell;
use kvrack_backend::Result;

use super::output;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The shell that is to read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(super) fn run(Args { shell }: &Args, mut command: clap::Command) -> Result<()> {
    // Written straight to a pipe that has closed, it would panic.
    let mut script = Vec::new();
    clap_complete::generate(*shell, &mut command, "kvrack", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}
