//! `kvrack serve`: one manager for every engine on the host.

use std::{
    env, fmt,
    path::PathBuf,
    process::{self, Command},
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_manager::{Builder, Config, config::http_address};
use kvrack_server::{About, Program, Server, Socket};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{interrupt::Interrupt, logs, output, place::Place, systemd};

#[derive(Clone, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    place: Place,
    /// Answer HTTP at this IP address and port, or `off` [default: the config's server.http]
    #[arg(long, value_name = "ADDRESS")]
    http: Option<String>,
    /// Exit once there has been no client for this long
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "5s")]
    exit_when_idle: Option<humantime::Duration>,
    /// Replace the server that runs at the socket, and keep its RAM and its clients
    #[arg(long)]
    take_over: bool,
    /// Once another process has taken over, wait for SIGTERM, where an exit would bring a restart
    #[arg(long)]
    linger: bool,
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
    let config = args.config()?;
    let (mut interrupt, hangups) = (Interrupt::listen()?, signal(SignalKind::hangup())?);
    // Each client takes two descriptors, and each segment one.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let open = async {
        if args.take_over
            && let Some(server) = take_over(&config, args.for_engine).await?
        {
            return Ok(server);
        }
        let socket = match args.for_engine {
            true => Socket::claim_for_engine(&config.server).await?,
            false => Socket::claim(&config.server).await?,
        };
        Server::new(socket, crate::builder(config.clone()).open_early().await?, &config)
    };
    let server = interrupt.unless(open).await?;
    tokio::spawn(reload_on(hangups, config.server.socket));
    // So that the warnings of the start come before the word that it is over.
    logs::flush();
    output::report(&Ready(server.about()), json)?;
    let About { version, pid, config, socket, .. } = server.about();
    tracing::info!(version, pid, config, socket, "the server is ready");
    systemd::notify_ready();
    let server = server
        .exit_when_idle(args.exit_when_idle.map(Duration::from))
        .flush_within(args.flush_timeout.into())
        .restartable(args.clone(), args.linger);
    server.run(interrupt.asked()).await
}

/// With `None` there is no server, or it has died meanwhile, and this one starts as usual.
async fn take_over(config: &Config, is_for_engine: bool) -> Result<Option<Server>> {
    let error = match Server::take_over(crate::builder(config.clone()), is_for_engine).await {
        Err(error) if error.kind() == ErrorKind::Io => error,
        outcome => return outcome,
    };
    match kvrack_server::inspect(&config.server.socket).await {
        Err(absence) if absence.kind() == ErrorKind::Io => {
            tracing::warn!("{error}; starting with empty RAM");
            Ok(None)
        }
        _ => Err(error),
    }
}

/// The server logs how each reload ends.
async fn reload_on(mut hangups: Signal, socket: PathBuf) {
    while hangups.recv().await.is_some() {
        if let Err(error) = kvrack_server::reload(&socket).await {
            tracing::debug!("SIGHUP: {error}");
        }
    }
}

impl Program for Args {
    fn config(&self) -> Result<Config> {
        let mut config = self.place.clone().config()?;
        if let Some(address) = &self.http {
            config.server.http = http_address(address).map_err(|error| error.context("--http"))?;
        }
        Ok(config)
    }

    fn builder(&self, config: Config) -> Builder {
        crate::builder(config)
    }

    /// It goes by the name that this process was started under, which leads to the new file.
    fn successor(&self) -> Result<Command> {
        let mut words = env::args_os();
        let program = words.next().filter(|_| process::id() != 1).ok_or_else(|| {
            Error::input(
                "it is its container's first process, whose exit would end the new one too; run \
                 `kvrack serve --take-over` in another container",
            )
        })?;
        let mut command = Command::new(program);
        command.args(words).args((!self.take_over).then_some("--take-over"));
        Ok(command)
    }

    fn upgraded(&self, pid: u32) {
        systemd::notify_successor(pid);
    }
}

impl fmt::Display for Ready<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kvrack is ready, and listening on {}", output::plain(&self.0.socket))?;
        self.0.http.map_or(Ok(()), |http| writeln!(f, "Its status page is at http://{http}/"))
    }
}
