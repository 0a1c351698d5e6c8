//! Runs the checks in order, each under a deadline, and turns a panic or a hang into a failure.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use kvrack_backend::{Factory, Settings};

use crate::{
    Failure, Report, Skip,
    checks::CHECKS,
    report::{Outcome, Stop},
    subject::Subject,
};

const DEADLINE: Duration = Duration::from_secs(60);

const OPEN: &str = "Settings that `describe` accepts must open, with the storage that it \
    described and limits that can be met. Otherwise the tier cannot start.";
const CLOSE: &str = "Removing records, flushing and closing must succeed. Otherwise the suite's \
    records stay behind, and a restart may find the store locked.";

/// Opens a backend, holds it to the contract, and closes it.
///
/// The store may hold other records. The suite uses random keys, removes them again, and keeps
/// under a quarter of the capacity. Each check has a minute; after one that hangs, the rest are
/// skipped. It needs a tokio runtime with a timer.
pub async fn run(factory: &dyn Factory, settings: &Settings) -> Report {
    run_with(factory, settings, DEADLINE, &|_, _| true).await
}

/// Hears of each check before it starts, with the report so far. False asks the run to close.
pub(crate) type Observer<'a> = &'a (dyn Fn(&'static str, &Report) -> bool + Sync);

pub(crate) async fn run_with(
    factory: &dyn Factory,
    settings: &Settings,
    deadline: Duration,
    observer: Observer<'_>,
) -> Report {
    let mut run = Run { report: Report::default(), hung: None, deadline, observer };
    let Some(subject) = run.step("open", OPEN, Subject::open(factory, settings)).await else {
        run.report.skipped.extend(CHECKS.iter().map(|check| Skip {
            check: check.name,
            reason: "the backend did not open".to_owned(),
        }));
        return run.report;
    };
    for check in CHECKS {
        if let Some(hung) = run.hung {
            let reason = format!("the backend stopped answering in \"{hung}\"");
            run.report.skipped.push(Skip { check: check.name, reason });
            continue;
        }
        let checked = async {
            let outcome = (check.run)(&subject).await;
            subject.make_room().await;
            outcome
        };
        run.step(check.name, check.meaning, checked).await;
    }
    run.step("close", CLOSE, subject.close()).await;
    run.report
}

struct Run<'a> {
    deadline: Duration,
    observer: Observer<'a>,
    report: Report,
    /// The check that ran past its deadline.
    hung: Option<&'static str>,
}

impl Run<'_> {
    async fn step<T>(
        &mut self,
        check: &'static str,
        meaning: &'static str,
        work: impl Future<Output = Outcome<T>>,
    ) -> Option<T> {
        (self.observer)(check, &self.report);
        let guarded = tokio::time::timeout(self.deadline, AssertUnwindSafe(work).catch_unwind());
        let problem = match guarded.await {
            Ok(Ok(Ok(value))) => {
                self.report.passed.push(check);
                return Some(value);
            }
            Ok(Ok(Err(Stop::Skip(reason)))) => {
                self.report.skipped.push(Skip { check, reason });
                return None;
            }
            Ok(Ok(Err(Stop::Fail(problem)))) => problem,
            Ok(Err(panic)) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied());
                format!("the backend panicked: {}", text.unwrap_or("no message"))
            }
            Err(_) => {
                self.hung = Some(check);
                format!("no answer within {:?}; every call must end", self.deadline)
            }
        };
        self.report.failed.push(Failure { check, problem, meaning });
        None
    }
}
