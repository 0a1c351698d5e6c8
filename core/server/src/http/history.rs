//! The counters of the last hour, from which the page draws its charts when it opens.

use std::{collections::VecDeque, time::Duration};

use kvrack_manager::Status;
use serde::Serialize;

/// The time between two samples.
pub(super) const INTERVAL: Duration = Duration::from_secs(10);
const SPAN_SECONDS: f64 = 3600.0;

#[derive(Clone, Copy, Default, Serialize)]
struct Sample {
    uptime_seconds: f64,
    looked_up_tokens: u64,
    loaded_tokens: u64,
    loaded_bytes: u64,
    written_bytes: u64,
}

/// The oldest first. Counters start at 0.
#[derive(Clone, Serialize)]
pub(super) struct History(VecDeque<Sample>);

impl Default for History {
    fn default() -> Self {
        Self([Sample::default()].into())
    }
}

impl History {
    pub(super) fn add(&mut self, status: &Status) {
        let Status { uptime_seconds, looked_up_tokens, loaded_tokens, .. } = *status;
        let loaded_bytes = status.tiers.iter().map(|tier| tier.hit_bytes).sum();
        let written_bytes = status.tiers.iter().map(|tier| tier.written_bytes).sum();
        let span = uptime_seconds - SPAN_SECONDS..uptime_seconds;
        self.0.retain(|sample| span.contains(&sample.uptime_seconds));
        self.0.push_back(Sample {
            uptime_seconds,
            looked_up_tokens,
            loaded_tokens,
            loaded_bytes,
            written_bytes,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_one_hour() {
        let (mut history, mut status) = (History::default(), Status::default());
        for step in 1..=1000 {
            (status.uptime_seconds, status.loaded_tokens) = (f64::from(step * 10), step as u64);
            history.add(&status);
        }
        let loaded: Vec<_> = history.0.iter().map(|sample| sample.loaded_tokens).collect();
        assert_eq!(loaded, Vec::from_iter(640..=1000));
    }
}
