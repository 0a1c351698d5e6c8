//! What the result of a call means for its tier, and what becomes of a tier that is bypassed.

use kvrack_backend::{Error, ErrorKind, Result};

use crate::{state::State, tier::Access};

/// Judges a tier by one call, which was `overdue` or gave these results.
///
/// A tier that is bypassed gives up the writes in its queue, so that they hold no memory. It keeps
/// its chunks, and is owed what RAM holds.
pub(crate) fn judge<T>(
    state: &mut State,
    tier: usize,
    access: Access,
    results: &[Result<T>],
    overdue: bool,
) {
    state.traffic[tier].health.judge(access, results, overdue);
    let Some(error) = results.iter().find_map(|result| result.as_ref().err()) else { return };
    note_error(state, tier, error);
    let before = (state.readable(), state.writable());
    state.follow_health();
    if before == (state.readable(), state.writable()) {
        return;
    }
    warn(state, tier);
    for key in state.traffic[tier].queue.unstarted_keys() {
        state.fail_write(tier, &key);
    }
    if !state.readable().contains(tier) {
        state.traffic[tier].reads.failures.clear();
    }
    let error = unavailable(state, tier);
    state.traffic[tier].fail_flushes(&error);
}

/// This kind of call has been found to work.
pub(crate) fn heal(state: &mut State, tier: usize, access: Access) {
    state.traffic[tier].health.heal(access, state.index.now().real);
    state.follow_health();
}

pub(crate) fn note_error(state: &mut State, tier: usize, error: &Error) {
    let message = error.to_string();
    state.errors.add(&state.tiers[tier].name, &message);
    state.traffic[tier].counters.totals.last_error = Some(message);
}

/// Logs that a tier is bypassed.
pub(crate) fn warn(state: &mut State, tier: usize) {
    state.warnings.push(format!("tier {:?} {}", state.tiers[tier].name, describe(state, tier)));
}

/// Why a tier that is bypassed cannot be used.
pub(crate) fn unavailable(state: &State, tier: usize) -> Error {
    Error::new(ErrorKind::Io, format!("it {}", describe(state, tier)))
}

fn describe(state: &State, tier: usize) -> String {
    if state.released.contains(tier) {
        return "is closed after a failed reload or take-over; the server's log says why".into();
    }
    let cause = state.traffic[tier].counters.totals.last_error.as_deref();
    let part = if state.readable().contains(tier) { ", but serves reads" } else { "" };
    format!("is bypassed until it heals{part}: {}", cause.unwrap_or("it is being scanned"))
}
