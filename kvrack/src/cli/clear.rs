//! `kvrack clear`: drops a running server's chunks for good.

use std::{ffi::OsString, fmt, os::unix::ffi::OsStringExt};

use clap::builder::NonEmptyStringValueParser;
use kvrack_backend::Result;
use kvrack_manager::{Scope, service};
use serde::Serialize;

use super::{
    output::{self, count},
    place::Place,
};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    which: Which,
    /// Also remove them from shared tiers, and from every host that uses those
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
    cleared_chunks: u64,
    notes: Vec<String>,
    /// Only if nothing matched.
    #[serde(skip_serializing_if = "Option::is_none")]
    known_models: Option<Vec<String>>,
}

pub(super) async fn run(Args { which, shared, place }: Args, json: bool) -> Result<()> {
    let (cleared, scope) = match (which.model.clone(), which.tenant) {
        (Some(model), _) => ("model", Scope::Model(model)),
        (_, Some(salt)) => ("tenant", Scope::Tenant(salt.into_vec())),
        _ => ("all", Scope::All),
    };
    let socket = place.socket()?;
    let manager = crate::connect(&socket).await?;
    let service::Cleared { chunks: cleared_chunks, mut notes } =
        service::of(&manager).clear(scope, shared).await?;
    let server = kvrack_server::inspect(&socket).await?;
    for tier in server.status.tiers.iter().filter(|tier| tier.shared) {
        let why = match (tier.read_only, shared) {
            (true, _) => "it is read-only",
            (false, false) => "add --shared to remove them for every host",
            (false, true) => continue,
        };
        notes.push(format!(
            "tier {:?} keeps any records that it has, for other hosts; {why}",
            tier.name
        ));
    }
    if shared && !server.status.tiers.iter().any(|tier| tier.shared) {
        notes.push("this server has no shared tier, so no other host was cleared".into());
    }
    notes.iter().for_each(output::note);
    let (socket, model) = (socket.display().to_string(), which.model);
    let known_models = (cleared_chunks == 0).then_some(server.models);
    output::report(
        &Report { cleared, model, shared, socket, cleared_chunks, notes, known_models },
        json,
    )
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whose = match (&self.model, self.cleared) {
            (Some(model), _) => format!(" of model {model:?}"),
            (_, "tenant") => " of the tenant".into(),
            _ => String::new(),
        };
        let socket = output::plain(&self.socket);
        let Some(models) = &self.known_models else {
            let (number, plural) =
                (count(self.cleared_chunks), if self.cleared_chunks == 1 { "" } else { "s" });
            return writeln!(f, "Cleared {number} chunk{plural}{whose} at {socket}.");
        };
        writeln!(f, "Nothing matched: the server at {socket} knew of no chunks{whose}.")?;
        if self.cleared == "tenant" {
            writeln!(f, "--tenant takes the salt, and not the name that `kvrack status` shows.")?;
        }
        if models.is_empty() {
            return writeln!(f, "It has no chunks of any model.");
        }
        let models: Vec<_> = models.iter().map(|model| format!("{model:?}")).collect();
        writeln!(f, "The models that it knows: {}.", models.join(", "))
    }
}
