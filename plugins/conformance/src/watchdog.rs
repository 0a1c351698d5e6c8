//! Runs the suite on a thread of its own, since no timer ends a check whose thread is blocked.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use futures_util::FutureExt;
use kvrack_backend::{Factory, Result, Settings};
use tokio::{runtime::Handle, sync::mpsc};

use crate::{Failure, Report, runner::run_with};

/// Lets the run's own deadline come first, after which it can still remove its records.
const GRACE: Duration = Duration::from_secs(2);

const BLOCKED: &str = "Only `open`, `release` and the functions that say so may block, and those \
    must return. Otherwise one tier stalls every other. No later check ran.";

/// As [`run`](crate::run), but it returns even if the backend blocks its caller for ever.
///
/// `on_check` has returned before each check starts. Once `stop` resolves, the run closes after
/// the check that is under way. It needs a runtime with several threads.
pub async fn run_watched(
    factory: Arc<dyn Factory>,
    settings: Settings,
    deadline: Duration,
    on_check: impl Fn(&'static str) + Send + Sync + 'static,
    stop: impl Future<Output = ()>,
) -> Result<Report> {
    let (sender, mut progress) = mpsc::unbounded_channel();
    let (runtime, stopper) = (Handle::current(), Arc::new(AtomicBool::new(false)));
    let is_stopped = stopper.clone();
    thread::Builder::new().name("kvrack-suite".to_owned()).spawn(move || {
        let observer = |check, report: &Report| {
            on_check(check);
            drop(sender.send((Some(check), report.clone())));
        };
        let report =
            runtime.block_on(run_with(&*factory, &settings, deadline, &observer, &is_stopped));
        drop(sender.send((None, report)));
    })?;
    let (mut check, mut report, mut stop) = ("open", Report::default(), pin!(stop.fuse()));
    loop {
        tokio::select! {
            () = &mut stop => stopper.store(true, Relaxed),
            heard = tokio::time::timeout(deadline.saturating_add(GRACE), progress.recv()) => {
                match heard {
                    Ok(Some((Some(next), so_far))) => (check, report) = (next, so_far),
                    Ok(Some((None, whole))) => return Ok(whole),
                    Ok(None) | Err(_) => break,
                }
            }
        }
    }
    let problem = format!("the backend blocked its caller's thread for over {deadline:?}");
    report.failed.push(Failure { check, problem, meaning: BLOCKED });
    Ok(report)
}
