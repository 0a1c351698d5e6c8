//! The `kvrack` command.
#![forbid(unsafe_code)]

use std::{env, process::ExitCode};

fn main() -> ExitCode {
    ExitCode::from(kvrack::cli::main(env::args_os()))
}
