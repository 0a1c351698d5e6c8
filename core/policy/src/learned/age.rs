//! Ages in milliseconds, in spans of half an octave each.

use std::ops::Range;

/// The last one starts after nine hours, and takes all later ages too.
pub(super) const SPANS: usize = 40;
const FIRST_END: u64 = 64;

pub(super) fn span_of(age: u64) -> usize {
    let square = u128::from(age).pow(2) / u128::from(FIRST_END).pow(2);
    square.checked_ilog2().map_or(0, |log| log as usize + 1).min(SPANS - 1)
}

pub(super) fn ages_of(span: usize) -> Range<u64> {
    let end = |span: usize| (FIRST_END << (span / 2)) * [128, 181][span % 2] / 128;
    span.checked_sub(1).map_or(0, end)..end(span)
}
