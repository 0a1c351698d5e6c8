//! `kvrack pin` and `kvrack unpin`: keep a prompt's chunks from eviction, and let them go again.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use kvrack_backend::{Error, Result};
use kvrack_manager::{PinStatus, service};
use serde::Serialize;

use super::{
    output::{self, count},
    place::Place,
    prompt::Prompt,
};

#[derive(clap::Args)]
pub(super) struct PinArgs {
    #[command(flatten)]
    prompt: Prompt,
    /// End the pin after this long, such as 8h [default: never]
    #[arg(long = "for", value_name = "TIME")]
    time: Option<humantime::Duration>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
#[command(override_usage = "kvrack unpin [OPTIONS] --model <NAME> --tokens <FILE>
       kvrack unpin [OPTIONS] --id <ID>")]
pub(super) struct UnpinArgs {
    #[command(flatten)]
    prompt: Option<Prompt>,
    /// The pin's id, as `kvrack status` shows it, in place of its prompt
    #[arg(long, conflicts_with = "prompt")]
    id: Option<String>,
    #[command(flatten)]
    place: Place,
}

/// There is a pin for each namespace in which the model is served.
#[derive(Serialize)]
struct Pinned {
    pins: Vec<PinStatus>,
}

#[derive(Serialize)]
struct Unpinned {
    unpinned: Vec<String>,
}

pub(super) async fn pin(PinArgs { prompt, time, place }: PinArgs, json: bool) -> Result<()> {
    let (prompt, mut pins) = (prompt.locate(&place.socket()?).await?, Vec::new());
    let mut outcome = Ok(());
    for chain in prompt.chains()? {
        match prompt.manager.pin(&chain, time.map(Duration::from)).await {
            Ok(pin) => pins.push(pin),
            Err(refusal) => outcome = Err(refusal),
        }
    }
    if !pins.is_empty() {
        output::report(&Pinned { pins }, json)?;
    }
    outcome
}

pub(super) async fn unpin(UnpinArgs { prompt, id, place }: UnpinArgs, json: bool) -> Result<()> {
    let socket = place.socket()?;
    let (manager, ids) = match prompt {
        Some(prompt) => {
            let prompt = prompt.locate(&socket).await?;
            let id = |fields| prompt.chain(fields, &prompt.salt).map(|it| service::pin_id(&it));
            (prompt.manager.clone(), prompt.known.iter().map(id).collect::<Result<_>>()?)
        }
        None => (crate::connect(&socket).await?, Vec::from_iter(id)),
    };
    let mut unpinned = Vec::new();
    for id in ids {
        if service::of(&manager).unpin(&id).await? {
            unpinned.push(id);
        }
    }
    if unpinned.is_empty() {
        return Err(Error::input(
            "there is no such pin; give the prompt and the tenant that were pinned, or an --id \
             that `kvrack status` lists",
        ));
    }
    output::report(&Unpinned { unpinned }, json)
}

impl fmt::Display for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for PinStatus { id, tokens, held_tokens, expires, .. } in &self.pins {
            // Later years have no text.
            const YEAR_10000: u64 = 253_402_300_800;
            let end = expires.filter(|it| *it < YEAR_10000).map(Duration::from_secs);
            let until = end.map_or("it is unpinned".into(), |end| {
                humantime::format_rfc3339(SystemTime::UNIX_EPOCH + end).to_string()
            });
            writeln!(f, "Pinned {} tokens as {id}, until {until}.", count(*tokens))?;
            if held_tokens < tokens {
                let held = count(*held_tokens);
                writeln!(
                    f,
                    "It holds {held} of them. The rest are not stored yet, or a pin_limit or a \
                     write_budget has no room for them yet."
                )?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Unpinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids = output::plain(self.unpinned.join(", "));
        writeln!(f, "Unpinned {ids}. The chunks stay cached until they are evicted.")
    }
}
