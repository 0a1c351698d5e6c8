//! `kvrack clear`: drops a running server's chunks for good.

use std::{ffi::OsString, fmt, os::unix::ffi::OsStringExt};

use clap::builder::NonEmptyStringValueParser;
use kvrack_backend::Result;
use kvrack_manager::Scope;
use serde::Serialize;

use super::{output, place::Place};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    which: Which,
    /// Also remove them from shared tiers, for every host
    #[arg(long)]
    shared: bool,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Which {
    /// Every chunk
    #[arg(long)]
    all: bool,
    /// The chunks of the model with this name, as `kvrack status` shows it
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// The chunks that were stored with this salt
    #[arg(long, value_name = "SALT")]
    tenant: Option<OsString>,
}

/// A salt is a secret, so it is not repeated.
#[derive(Serialize)]
struct Report {
    cleared: &'static str,
    model: Option<String>,
    shared: bool,
    socket: String,
}

pub(super) async fn run(Args { which, shared, place }: Args, json: bool) -> Result<()> {
    let (cleared, scope) = match (which.model.clone(), which.tenant) {
        (Some(model), _) => ("model", Scope::Model(model)),
        (_, Some(salt)) => ("tenant", Scope::Tenant(salt.into_vec())),
        _ => ("all", Scope::All),
    };
    let socket = place.socket()?;
    let manager = crate::connect(&socket).await?;
    if shared { manager.clear_shared(scope).await } else { manager.clear(scope).await }?;
    for tier in manager.status().await?.tiers.iter().filter(|tier| tier.shared) {
        let why = match (tier.read_only, shared) {
            (true, _) => "it is read-only",
            (false, false) => "add --shared to remove them for every host",
            (false, true) => continue,
        };
        output::note(format_args!(
            "tier {:?} keeps its records and goes on serving them; {why}",
            tier.name
        ));
    }
    let socket = socket.display().to_string();
    output::report(&Report { cleared, model: which.model, shared, socket }, json)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match (&self.model, self.cleared) {
            (Some(model), _) => format!("the chunks of model {model:?}"),
            (_, "tenant") => "the tenant's chunks".into(),
            _ => "all chunks".into(),
        };
        writeln!(f, "Cleared {what} at {}.", output::plain(&self.socket))
    }
}
