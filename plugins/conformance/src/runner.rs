//! Runs the checks in order, each under a deadline, and turns a panic or a hang into a failure.

use std::{
    panic::AssertUnwindSafe,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use kvrack_backend::{Factory, Settings};

use crate::{
    Failure, Report, Skip,
    checks::{AFTER_CLOSE, CHECKS, Check},
    report::{Outcome, Stop},
    subject::Subject,
};

const DEADLINE: Duration = Duration::from_secs(60);

const OPEN: &str = "Settings that `describe` accepts must open, with the storage that it \
    described and limits that can be met. Otherwise the tier cannot start.";
const SURVEY: &str = "A store must be in reach and list its records. Otherwise the suite cannot \
    tell how much it may write without harming them.";
const CLOSE: &str = "Removing records, flushing and closing must succeed. Otherwise the suite's \
    records stay behind, and a restart may find the store locked.";

/// Opens a backend, holds it to the contract, and closes it.
///
/// The store may hold other records. The suite uses random keys, removes them again, and keeps
/// under a quarter of the free capacity, or under 4 MiB in a shared store that is in use. With
/// [`Settings::read_only`] it writes nothing. Each check has a minute; after one that hangs, the
/// rest are skipped. It needs a tokio runtime with a timer.
///
/// A second completion cannot be traced to its plugin, so it fails each run under way in the process.
pub async fn run(factory: &dyn Factory, settings: &Settings) -> Report {
    run_with(factory, settings, DEADLINE, &|_, _| (), &AtomicBool::new(false)).await
}

/// Hears of each check before it starts, with the report so far.
pub(crate) type Observer<'a> = &'a (dyn Fn(&'static str, &Report) + Sync);

pub(crate) async fn run_with(
    factory: &dyn Factory,
    settings: &Settings,
    deadline: Duration,
    observer: Observer<'_>,
    is_stopped: &AtomicBool,
) -> Report {
    let mut run = Run { report: Report::default(), halt: None, deadline, observer };
    let Some(subject) = run.step("open", OPEN, Subject::open(factory, settings)).await else {
        let all = CHECKS.iter().chain(AFTER_CLOSE);
        all.for_each(|check| run.skip(check.name, "the backend did not open"));
        return run.report;
    };
    let needs_survey = subject.outlasts_close() && !subject.is_read_only();
    if needs_survey && run.step("survey", SURVEY, subject.survey()).await.is_none() {
        run.halt = Some("what the store holds is not known".to_owned());
    }
    for check in CHECKS {
        match run.halt.clone() {
            Some(reason) => run.skip(check.name, &reason),
            None if is_stopped.load(Relaxed) => run.skip(check.name, "the run was interrupted"),
            None => run.check(check, &subject).await,
        }
    }
    subject.loans.begin("close");
    run.step("close", CLOSE, subject.close()).await;
    for check in AFTER_CLOSE {
        run.check(check, &subject).await;
    }
    run.report.notes = subject.notes();
    run.report
}

struct Run<'a> {
    report: Report,
    /// Why no further check may call the backend.
    halt: Option<String>,
    deadline: Duration,
    observer: Observer<'a>,
}

impl Run<'_> {
    async fn check(&mut self, check: &Check, subject: &Subject<'_>) {
        if check.writes && subject.is_read_only() {
            return self.skip(check.name, "it writes, and the tier is read-only");
        }
        subject.loans.begin(check.name);
        let checked = async {
            let outcome = (check.run)(subject).await;
            subject.make_room().await;
            outcome
        };
        self.step(check.name, check.meaning, checked).await;
    }

    fn skip(&mut self, check: &'static str, reason: &str) {
        self.report.skipped.push(Skip { check, reason: reason.to_owned() });
    }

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
                self.skip(check, &reason);
                return None;
            }
            Ok(Ok(Err(Stop::Fail(problem)))) => problem,
            Ok(Err(panic)) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied());
                format!("the backend panicked: {}", text.unwrap_or("no message"))
            }
            Err(_) => {
                self.halt = Some(format!("the backend stopped answering in \"{check}\""));
                format!("no answer within {:?}; every call must end", self.deadline)
            }
        };
        self.report.failed.push(Failure { check, problem, meaning });
        None
    }
}
