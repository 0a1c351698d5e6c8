//! `kvrack plugin test`: the conformance suite, on each tier of a config or on one library.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use kvrack_backend::{Error, ErrorKind, Factory, Result, Settings, Storage, did_you_mean};
use kvrack_loader::Plugin;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::cli::{interrupt::Interrupt, output, place::ConfigFile};

/// For a library with no config: a quarter of it holds the suite's longest record.
const CAPACITY: u64 = 512 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A plugin to test with no config
    #[arg(value_name = "LIBRARY", conflicts_with_all = ["config", "tier"])]
    library: Option<PathBuf>,
    /// The options of LIBRARY, as a JSON object
    #[arg(long, value_name = "JSON", requires = "library")]
    options: Option<String>,
    #[command(flatten)]
    file: ConfigFile,
    /// Test only this tier
    #[arg(long, value_name = "NAME")]
    tier: Option<String>,
    /// How long each check may take
    #[arg(long, value_name = "TIME", default_value = "60s")]
    timeout: humantime::Duration,
}

type Subject = (Arc<dyn Factory>, Settings);

#[derive(Default, Serialize)]
struct Report {
    passed: usize,
    failed: usize,
    skipped: usize,
    tiers: Vec<Tier>,
}

#[derive(Serialize)]
struct Tier {
    name: String,
    #[serde(rename = "type")]
    backend: String,
    #[serde(flatten)]
    checks: kvrack_conformance::Report,
}

pub(super) async fn run(args: Args, json: bool) -> Result<()> {
    let (deadline, mut report) = (*args.timeout, Report::default());
    let subjects = super::loading::within(deadline, move || args.subjects()).await?;
    let mut interrupt = Interrupt::listen()?;
    let mut ended = Ok(());
    for (factory, settings) in subjects {
        let (name, backend) = (settings.tier.clone(), factory.name().to_owned());
        // A line and not a bar, so that the last one names the check in which a plugin crashed.
        let tier = name.clone();
        let announce = move |check| output::note(format_args!("tier {tier:?}: checking {check}"));
        let stop = interrupt.asked();
        let checks = kvrack_conformance::run_watched(factory, settings, deadline, announce, stop);
        report.add(Tier { name, backend, checks: checks.await? });
        ended = interrupt.unless(async { Ok(()) }).await;
        if ended.is_err() {
            break;
        }
    }
    output::report(&report, json)?;
    ended.and(match report.failed {
        0 => Ok(()),
        failed => Err(Error::new(ErrorKind::Internal, format!("{failed} of the checks failed"))),
    })
}

impl Args {
    fn subjects(self) -> Result<Vec<Subject>> {
        if let Some(library) = &self.library {
            return Ok(vec![of_library(library, self.options.as_deref())?]);
        }
        let mut config = self.file.load()?;
        if let Some(name) = &self.tier {
            let names: Vec<_> = config.tiers.iter().map(|tier| tier.name.as_str()).collect();
            let advice = did_you_mean(name, &names);
            config.tiers.retain(|tier| tier.name.eq_ignore_ascii_case(name));
            if config.tiers.is_empty() {
                return Err(Error::input(format!("--tier: {name:?} is no tier; {advice}")));
            }
        }
        config.listeners.clear();
        crate::builder(config).tier_backends()
    }
}

fn of_library(path: &Path, options: Option<&str>) -> Result<Subject> {
    if path.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "toml") {
        return Err(Error::input(format!("{path:?} is no library; name a config with --config")));
    }
    let options: Map<String, Value> =
        serde_json::from_str(options.unwrap_or("{}")).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            // The parser's own message could quote a secret.
            Error::input(format!(
                r#"--options: no JSON object, at {line}:{column}; write it as '{{"path": "cache"}}'"#
            ))
        })?;
    let plugin = Plugin::load(path)?;
    let mut settings = Settings::new(plugin.name(), None, options.into());
    let described = plugin.describe(&settings).map_err(|error| error.context(path.display()))?;
    if described.storage != Storage::Shared {
        settings.capacity = Some(CAPACITY);
    }
    Ok((Arc::new(plugin), settings))
}

impl Report {
    fn add(&mut self, tier: Tier) {
        self.passed += tier.checks.passed.len();
        self.failed += tier.checks.failed.len();
        self.skipped += tier.checks.skipped.len();
        self.tiers.push(tier);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Tier { name, backend, checks } in &self.tiers {
            // Field by field, so that a line break from a plugin cannot forge a line.
            let mut checks = checks.clone();
            let problems = checks.failed.iter_mut().map(|failure| &mut failure.problem);
            let reasons = checks.skipped.iter_mut().map(|skip| &mut skip.reason);
            for text in problems.chain(reasons).chain(&mut checks.notes) {
                *text = output::plain(&text);
            }
            writeln!(f, "{}", output::plain(format_args!("tier {name:?} ({backend})")))?;
            checks.to_string().lines().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        let Self { passed, failed, skipped, .. } = self;
        match self.tiers.len() {
            ..=1 => Ok(()),
            _ => writeln!(f, "In all: {passed} passed, {failed} failed, {skipped} skipped"),
        }
    }
}
