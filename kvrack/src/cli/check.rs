//! `kvrack check`: validates a config and shows it resolved.

use std::{fmt, path::PathBuf};

use kvrack_backend::{Result, show_size};
use kvrack_manager::{
    Checked, Config,
    config::{Compression, WriteMode},
};
use serde::Serialize;
use serde_json::Value;

use super::{output, table::Table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The config, in YAML or TOML [default: $KVRACK_CONFIG, or else the default config]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    /// The same as FILE
    #[arg(long, short, value_name = "FILE", conflicts_with = "file")]
    config: Option<PathBuf>,
    /// Also open and close every tier, and fail on what this machine lacks
    #[arg(long)]
    probe: bool,
}

#[derive(Serialize)]
struct Report {
    file: Option<String>,
    variables: Vec<String>,
    plugin_dirs: Vec<String>,
    state_dir: String,
    socket: String,
    socket_group: Option<String>,
    http: Option<String>,
    #[serde(flatten)]
    checked: Checked,
    probed: bool,
    notices: Vec<String>,
}

pub(super) async fn run(args: Args, json: bool) -> Result<()> {
    let config = Config::load(args.file.or(args.config).as_deref())?;
    let text = |path: &PathBuf| path.display().to_string();
    let builder = crate::builder(config.clone());
    let report = Report {
        file: config.file.as_ref().map(text),
        variables: config.variables,
        plugin_dirs: config.plugin_dirs.iter().map(text).collect(),
        state_dir: text(&config.state_dir),
        socket: text(&config.server.socket),
        socket_group: config.server.socket_group,
        http: config.server.http.map(|address| address.to_string()),
        checked: builder.check()?,
        probed: args.probe,
        notices: if args.probe { builder.probe().await? } else { Vec::new() },
    };
    for warning in &report.checked.warnings {
        output::note(format_args!("warning: {warning}"));
    }
    output::report(&report, json)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut about = Table::new(&["config", self.file.as_deref().unwrap_or("the default")], &[]);
        if !self.variables.is_empty() {
            about.row(["variables", &self.variables.join(", ")]);
        }
        about.row(["plugin_dirs", &self.plugin_dirs.join(", ")]);
        about.row(["state_dir", &self.state_dir]);
        about.row(["socket", &self.socket]);
        self.socket_group.iter().for_each(|group| about.row(["socket_group", group]));
        self.http.iter().for_each(|address| about.row(["http", address]));
        for listener in &self.checked.listeners {
            about.row([
                "listener",
                &format!("{} (from {})", listener.name, listener.library.display()),
            ]);
        }
        for file in &self.checked.key_files {
            about.row(["key file", &file.display().to_string()]);
        }
        about.row(["pool", &show_size(self.checked.pool_bytes)]);

        let mut tiers = Table::new(&["tier", "type", "capacity", "eviction", "options"], &[]);
        for tier in &self.checked.tiers {
            let library = tier.library.iter().map(|path| format!("(from {})", path.display()));
            let options = tier.options.iter().map(|(key, value)| match value {
                Value::String(text) => format!("{key}: {text}"),
                other => format!("{key}: {other}"),
            });
            let audit = tier.audit.iter().map(|audit| {
                let left_out = audit.exclude.iter().map(|name| format!(", no {name}"));
                let reading = if audit.read_back { ", reading back" } else { "" };
                format!("(audit: {}{reading}{})", audit.path.display(), String::from_iter(left_out))
            });
            let write = Some(tier.write).filter(|mode| *mode != WriteMode::Always);
            let write = write.map(|mode| format!("(write: {})", mode.name()));
            let budget = tier.write_budget_bytes.map(show_size);
            let write = write.or(budget.map(|size| format!("(write_budget: {size} a day)")));
            let ttl = tier.ttl_seconds.map(|seconds| format!("(ttl: {seconds}s)"));
            let compression = (tier.compression == Compression::Lossless)
                .then(|| "(compression: lossless)".into());
            let mut lines =
                options.chain(write).chain(ttl).chain(compression).chain(library).chain(audit);
            let capacity = output::capacity(tier.capacity_bytes, tier.shared, tier.read_only);
            let eviction = tier.eviction.as_deref().unwrap_or("-");
            let first = lines.next().unwrap_or_default();
            tiers.row([&*tier.name, &tier.backend, &capacity, eviction, &first]);
            lines.for_each(|line| tiers.row(["", "", "", "", &line]));
        }
        writeln!(f, "{about}\n{tiers}")?;

        for notice in &self.notices {
            writeln!(f, "note: {}", output::plain(notice))?;
        }
        if self.probed {
            writeln!(f, "The config is valid, and every tier opens.")
        } else {
            writeln!(f, "The config is valid. Add --probe to open its tiers.")
        }
    }
}
