//! How far a long run is: a bar in a terminal, and otherwise a line now and then.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kvrack_backend::Result;
use kvrack_manager::{Builder, Manager};

use super::{logs::BARS, output};

const REDRAW: Duration = Duration::from_millis(100);
const LINE_EVERY: Duration = Duration::from_secs(5);

/// One stage of a run. It leaves the screen when dropped.
pub(super) struct Progress {
    stage: &'static str,
    bar: ProgressBar,
    shown_at: Instant,
}

impl Progress {
    pub(super) fn new(stage: &'static str) -> Self {
        let bar = ProgressBar::new(100).with_prefix(stage).with_finish(ProgressFinish::AndClear);
        let bar = BARS.add(bar.with_style(style("{prefix} {spinner} {elapsed}")));
        if !BARS.is_hidden() {
            bar.enable_steady_tick(REDRAW);
        }
        Self { stage, bar, shown_at: Instant::now() }
    }

    pub(super) fn count_chunks(&mut self, done: u64, total: u64) {
        let share = done as f64 / total.max(1) as f64;
        let detail = || format!("{} of {} chunks", output::count(done), output::count(total));
        self.update(Some(share), detail);
    }

    /// Says what share is done, if that is known. `detail` is called only when it will be shown.
    pub(super) fn update(&mut self, done: Option<f64>, detail: impl FnOnce() -> String) {
        let is_bar = !BARS.is_hidden();
        if self.shown_at.elapsed() < if is_bar { REDRAW } else { LINE_EVERY } {
            return;
        }
        self.shown_at = Instant::now();
        let percent = done.map(|done| (done.clamp(0.0, 1.0) * 100.0) as u64);
        if is_bar {
            self.bar.set_style(style(match percent {
                Some(_) => "{prefix} [{bar:24}] {percent}% {wide_msg}",
                None => "{prefix} {spinner} {wide_msg}",
            }));
            self.bar.set_position(percent.unwrap_or(0));
            self.bar.set_message(detail());
        } else {
            let percent = percent.map(|percent| format!("{percent}%, ")).unwrap_or_default();
            output::note(format_args!("{}: {percent}{}", self.stage, detail()));
        }
    }
}

/// Opens the tiers, showing that recovery is under way.
pub(super) async fn open(builder: Builder) -> Result<Manager> {
    let _progress = Progress::new("opening");
    builder.open().await
}

fn style(template: &str) -> ProgressStyle {
    let style = ProgressStyle::with_template(template);
    style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}
