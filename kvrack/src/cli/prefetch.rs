//! `kvrack prefetch`: brings a prompt's chunks into RAM before a request needs them.

use std::fmt;

use kvrack_backend::Result;
use kvrack_manager::Explanation;
use serde::Serialize;

use super::{explain::write_hit, output, place::Place, prompt::Prompt};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    prompt: Prompt,
    #[command(flatten)]
    place: Place,
}

/// Where the prompt is afterwards, in each namespace in which the model is served.
#[derive(Serialize)]
struct Report {
    namespaces: Vec<Explanation>,
}

pub(super) async fn run(Args { prompt, place }: Args, json: bool) -> Result<()> {
    let (prompt, mut namespaces) = (prompt.locate(&place.socket()?).await?, Vec::new());
    for chain in prompt.chains()? {
        prompt.manager.prefetch(&chain).await?;
        namespaces.push(prompt.manager.explain(&chain).await?);
    }
    output::report(&Report { namespaces }, json)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.namespaces.iter().try_for_each(|explanation| write_hit(f, explanation))
    }
}
