//! Carries out reloads, upgrades and take-overs, one at a time, and mends what a failed one leaves.

use std::{fs::File, io, mem, os::fd::AsFd, process::ExitStatus, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    reload::{reload, reopen},
    running::{Program, Running},
    session::Ordered,
    take_over::give_way,
};
use crate::{
    detached::Detached,
    protocol::{Channel, Order, Reloaded, Step},
    socket::POLL,
};

/// The pause between tries to open the stores again doubles from the one to the other.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Orders {
    pub(super) program: Option<Box<dyn Program>>,
    /// The process that has been started to take over, and who has asked for that.
    upgrade: Option<(Detached, Channel)>,
    /// When the stores are next tried, and the pause before that.
    retry: Option<(Instant, Duration)>,
    /// Whether another process is the server now.
    pub(super) is_replaced: bool,
}

pub(super) enum Job {
    Order(Ordered),
    UpgradeEnded(io::Result<ExitStatus>),
    Reopen,
}

impl Orders {
    /// Serves until there is a job. Dropping the future loses none.
    pub(super) async fn next(&mut self, running: &mut Running) -> Job {
        let ended = async {
            while let Some((process, _)) = &mut self.upgrade {
                match process.ended().transpose() {
                    Some(status) => return Some(status),
                    None => sleep(POLL).await,
                }
            }
            None
        };
        let retry = self.retry.map(|(at, _)| at);
        tokio::select! {
            order = running.sessions.next_order(&running.host) => Job::Order(order),
            Some(status) = ended => Job::UpgradeEnded(status),
            () = sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => Job::Reopen,
        }
    }

    pub(super) async fn run(&mut self, job: Job, running: &mut Running) {
        let Some(program) = self.program.as_deref() else {
            if let Job::Order(Ordered { channel, .. }) = job {
                channel.fail(&Error::new(ErrorKind::Unsupported, "it is not a `kvrack serve`"));
            }
            return;
        };
        let mut failure = None;
        match job {
            Job::Order(Ordered { order: Order::Reload {}, channel, .. }) => {
                match reload(running, program).await {
                    Ok(reloaded) => {
                        let Reloaded {
                            added, removed, changed, kept_chunks, pause_seconds, ..
                        } = &reloaded;
                        tracing::info!(
                            ?added,
                            ?removed,
                            ?changed,
                            kept_chunks,
                            pause_seconds,
                            "the config has been reloaded"
                        );
                        channel.send(&Step::Reloaded(reloaded), []);
                    }
                    Err(error) => failure = Some(("reload", error, Some(channel))),
                }
            }
            Job::Order(Ordered { order: Order::Upgrade {}, channel, .. }) => {
                match start_successor(program, self.upgrade.is_some()) {
                    Ok(process) => self.upgrade = Some((process, channel)),
                    Err(error) => failure = Some(("upgrade", error, Some(channel))),
                }
            }
            Job::Order(Ordered { order: Order::TakeOver { version }, mut channel, sender }) => {
                let outcome = give_way(running, program, &mut channel, (version, &sender)).await;
                let upgrade = self.upgrade.take_if(|(process, _)| process.id() == sender.pid);
                let asker = upgrade.map(|(_, asker)| asker);
                if let Err(error) = outcome {
                    channel.fail(&error);
                    failure = Some(("take-over", error, asker));
                } else {
                    // Its closing tells the new process that this one has exited.
                    mem::forget(channel);
                    if let Some((asker, pid)) = asker.zip(sender.pid) {
                        program.upgraded(pid);
                        asker.send(&Step::Upgraded { pid }, []);
                    }
                    self.is_replaced = true;
                    return;
                }
            }
            Job::UpgradeEnded(status) => {
                let asker = self.upgrade.take().map(|(_, asker)| asker);
                failure = Some(("upgrade", why_it_ended(program, status), asker));
            }
            Job::Reopen => {}
        }
        if let Some((what, error, _)) = &failure {
            tracing::warn!("the {what} has failed, and the server goes on as it was: {error}");
        }
        if running.has_closed_stores
            && let Err(error) = reopen(running, program).await
        {
            let pause = self.retry.map_or(FIRST_PAUSE, |(_, pause)| LONGEST_PAUSE.min(2 * pause));
            tracing::warn!("only RAM serves until the other tiers can be opened again: {error}");
            self.retry = Some((Instant::now() + pause, pause));
        } else {
            self.retry = None;
        }
        running.turn = None;
        // Only now, so that whoever has asked finds the server as it was.
        if let Some((_, error, Some(asker))) = failure {
            asker.fail(&error);
        }
    }
}

/// The config is checked only now, since a newer kvrack may take one that this one refuses.
fn why_it_ended(program: &dyn Program, status: io::Result<ExitStatus>) -> Error {
    let is_mistake = status.as_ref().is_ok_and(|it| it.code() == Some(2));
    let check = || program.builder(program.config()?).successor(None).map(drop);
    if is_mistake && let Err(mistake) = check() {
        return mistake.context("the new process has not started");
    }
    let status = status.map_or_else(|error| error.to_string(), |it| it.to_string());
    let message = format!("the new process has ended ({status}); its lines in the log say why");
    Error::new(ErrorKind::Io, message)
}

fn start_successor(program: &dyn Program, has_started_one: bool) -> Result<Detached> {
    if has_started_one {
        return Err(Error::new(ErrorKind::Timeout, "another upgrade is under way"));
    }
    let command = program.successor()?;
    let (name, log) =
        (command.get_program().to_owned(), io::stderr().as_fd().try_clone_to_owned()?);
    Detached::spawn(command, File::from(log))
        .map_err(|error| Error::config(format!("cannot start {}: {error}", name.display())))
}
