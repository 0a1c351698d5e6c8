//! `kvrack explain`: says how far a prompt is cached, and why no further.

use std::{cmp::Reverse, collections::BTreeSet, fmt};

use kvrack_backend::Result;
use kvrack_manager::{
    Explanation, Miss, MissCause,
    service::{self, Fields, Owner},
};
use serde::Serialize;

use super::{
    output::{self, count, plain, roughly},
    place::Place,
    prompt::{Located, Prompt},
};

/// How many of a model's namespaces are searched, from the latest used on.
const MAX_SEARCHED: usize = 16;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    prompt: Prompt,
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize)]
struct Report {
    prompt_tokens: usize,
    /// As the status names it.
    tenant: String,
    /// Those in which the model is served.
    namespaces: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    fields: Fields,
    #[serde(flatten)]
    explanation: Explanation,
    /// The namespace that has the most of the prompt, if that is more.
    elsewhere: Option<Elsewhere>,
}

#[derive(Serialize)]
struct Elsewhere {
    hit_tokens: usize,
    differences: Vec<Difference>,
}

#[derive(Serialize)]
struct Difference {
    field: String,
    here: Option<String>,
    there: Option<String>,
}

pub(super) async fn run(Args { prompt, place }: Args, json: bool) -> Result<()> {
    let prompt = prompt.locate(&place.socket()?).await?;
    let (hits, mut namespaces) = (search(&prompt).await?, Vec::new());
    let tenant = service::tenant_name(Owner::tenant_id(&prompt.salt));
    for (fields, chain) in prompt.current.iter().zip(prompt.chains()?) {
        let explanation = prompt.manager.explain(&chain).await?;
        let longer = hits.iter().filter(|(.., hit)| *hit > explanation.hit_tokens);
        let others = longer.map(|&(there, is_unsalted, hit_tokens)| {
            let mut differences = differences(fields, there);
            let (field, here) = ("salt".into(), Some(format!("(that of tenant {tenant})")));
            differences.extend(is_unsalted.then_some(Difference { field, here, there: None }));
            Elsewhere { hit_tokens, differences }
        });
        let elsewhere = others
            .filter(|it| explanation.miss.is_some() && !it.differences.is_empty())
            .min_by_key(|it| (Reverse(it.hit_tokens), it.differences.len()));
        namespaces.push(Finding { fields: fields.clone(), explanation, elsewhere });
    }
    output::report(&Report { prompt_tokens: prompt.tokens.len(), tenant, namespaces }, json)
}

/// The tokens that each namespace has, and whether that is without the tenant's salt.
async fn search(prompt: &Located) -> Result<Vec<(&Fields, bool, usize)>> {
    let mut hits = Vec::new();
    for fields in prompt.known.iter().take(MAX_SEARCHED) {
        for salt in BTreeSet::from([&*prompt.salt, b""]) {
            let found = prompt.manager.explain(&prompt.chain(fields, salt)?).await?;
            hits.push((fields, salt != prompt.salt, found.hit_tokens));
        }
    }
    Ok(hits)
}

fn differences(here: &Fields, there: &Fields) -> Vec<Difference> {
    let names: BTreeSet<_> = here.keys().chain(there.keys()).collect();
    let differing = names.into_iter().filter(|name| here.get(*name) != there.get(*name));
    let describe = |name: &String| Difference {
        field: name.strip_prefix("field.").unwrap_or(name).into(),
        here: here.get(name).cloned(),
        there: there.get(name).cloned(),
    };
    differing.map(describe).collect()
}

/// How much is cached, and in which tiers.
pub(super) fn write_hit(f: &mut fmt::Formatter<'_>, found: &Explanation) -> fmt::Result {
    if found.tokens == 0 {
        return writeln!(
            f,
            "The prompt is shorter than one chunk, and only full chunks are cached."
        );
    }
    let [hit, all] = [found.hit_tokens, found.tokens].map(|tokens| count(tokens as u64));
    writeln!(f, "{hit} of the {all} tokens in the prompt's full chunks are cached.")?;
    let chunks = found.sources.last().map_or(1, |source| source.chunks.end.max(1));
    for source in &found.sources {
        let [start, end] = [source.chunks.start, source.chunks.end]
            .map(|chunk| (chunk * (found.hit_tokens / chunks)) as u64);
        writeln!(
            f,
            "  Tokens {} to {} are in tier {:?}.",
            count(start + 1),
            count(end),
            source.tier
        )?;
    }
    Ok(())
}

fn describe(Miss { cause, tier, seconds_ago, .. }: &Miss) -> String {
    let tier = tier.as_ref().map(|name| format!("tier {name:?}"));
    let [from, by] = ["from", "by"].map(|word| match &tier {
        Some(tier) => format!(" {word} {tier}"),
        None => String::new(),
    });
    let time = seconds_ago.map(|seconds| roughly(seconds.max(1) as f64));
    let ago = time.as_ref().map(|time| format!(" {time} ago")).unwrap_or_default();
    match cause {
        MissCause::NeverStored => format!(
            "was never stored, at least not in the {} that this server remembers",
            time.unwrap_or_default()
        ),
        MissCause::Dropped => {
            format!("was dropped{by}{ago}, since the pool was full or a tier was behind or down")
        }
        MissCause::Evicted => format!("was evicted{from}{ago}, since that was full"),
        MissCause::Declined => format!("was declined{by}{ago}, to keep within its write_budget"),
        MissCause::Expired => format!("expired{from}{ago}, since it was not used within the ttl"),
        MissCause::Cleared => format!("was cleared{ago}"),
        MissCause::Lost => {
            format!("was lost{by}{ago}: its write failed, or its record was damaged or gone")
        }
        MissCause::Unreachable => {
            format!("is only in {}, which is bypassed or stalled", tier.unwrap_or_default())
        }
        MissCause::Incomplete => "was stored for only some of its ranks or layer groups".into(),
        _ => "is missing for a reason that only a newer kvrack can name".into(),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { fields, explanation, elsewhere } in &self.namespaces {
            if self.namespaces.len() > 1 {
                let all = self.namespaces.iter().flat_map(|it| differences(fields, &it.fields));
                let own: BTreeSet<_> = all
                    .map(|it| format!("{} {}", it.field, it.here.as_deref().unwrap_or("not set")))
                    .collect();
                writeln!(f, "In the namespace with {}:", plain(Vec::from_iter(own).join(", ")))?;
            }
            write_hit(f, explanation)?;
            if let Some(miss) = &explanation.miss {
                writeln!(f, "The next chunk {}.", describe(miss))?;
            }
            let Some(Elsewhere { hit_tokens, differences }) = elsewhere else { continue };
            let tokens = count(*hit_tokens as u64);
            writeln!(f, "{tokens} tokens are cached under a namespace that differs in:")?;
            for Difference { field, here, there } in differences {
                let [here, there] =
                    [here, there].map(|it| plain(it.as_deref().unwrap_or("not set")));
                writeln!(f, "  {}: {here} here, and {there} there", plain(field))?;
            }
        }
        Ok(())
    }
}
