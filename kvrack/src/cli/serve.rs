//! `kvrack serve`: one manager for every engine on the host.

use std::{fmt, time::Duration};

use kvrack_backend::Result;
use kvrack_manager::config::http_address;
use kvrack_server::{About, Server, Socket};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;

use super::{interrupt::Interrupt, logs, output, place::Place, systemd};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    place: Place,
    /// Answer HTTP at this IP address and port, or `off` [default: the config's server.http]
    #[arg(long, value_name = "ADDRESS")]
    http: Option<String>,
    /// Exit once there has been no client for this long
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "5s")]
    exit_when_idle: Option<humantime::Duration>,
    /// An engine has started this server, so it gives way to one that is started by hand
    #[arg(long, hide = true)]
    for_engine: bool,
    /// The longest that the flush at the end may take
    #[arg(long, value_name = "TIME", default_value = "25s")]
    flush_timeout: humantime::Duration,
}

#[derive(Serialize)]
struct Ready<'a>(&'a About);

pub(super) async fn run(args: Args, json: bool) -> Result<()> {
    let mut config = args.place.config()?;
    if let Some(address) = &args.http {
        config.server.http = http_address(address).map_err(|error| error.context("--http"))?;
    }
    let mut interrupt = Interrupt::listen()?;
    // Each client takes two descriptors, and each segment one.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let open = async {
        let socket = match args.for_engine {
            true => Socket::claim_for_engine(&config.server).await?,
            false => Socket::claim(&config.server).await?,
        };
        Server::new(socket, crate::builder(config.clone()).open_early().await?, &config)
    };
    let server = interrupt.unless(open).await?;
    // So that the warnings of the start come before the word that it is over.
    logs::flush();
    output::report(&Ready(server.about()), json)?;
    let About { version, pid, config, socket, .. } = server.about();
    tracing::info!(version, pid, config, socket, "the server is ready");
    systemd::notify_ready();
    let server = server
        .exit_when_idle(args.exit_when_idle.map(Duration::from))
        .flush_within(args.flush_timeout.into());
    server.run(interrupt.asked()).await
}

impl fmt::Display for Ready<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kvrack is ready, and listening on {}", output::plain(&self.0.socket))?;
        self.0.http.map_or(Ok(()), |http| writeln!(f, "Its status page is at http://{http}/"))
    }
}
