//! One request's use of a run of chunks that are alike, and all that could be known of it then.

use super::age::span_of;

pub(super) const INPUTS: usize = PARTS + 2 * MEASURES;
const PARTS: usize = 5;
const MEASURES: usize = 9;

pub(super) type Inputs = [f32; INPUTS];

/// Where a run lies in its prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// Several prompts have gone their own ways after it.
    Shared,
    Old,
    New,
    /// The last chunk, which the next turn often rewrites.
    OldEnd,
    NewEnd,
}

/// A count or an age, in half octaves from 1. Zero says that it does not apply.
pub(super) type Level = u8;

pub(super) fn level(count: usize) -> Level {
    (count as u128 + 1).pow(2).ilog2() as Level + 1
}

/// What a request says of its conversation. A shared prefix belongs to none, and has only zeros.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Turn {
    /// How many requests came before it.
    pub(super) number: u8,
    /// The running mean of the spans between them, in quarters.
    pub(super) pace: u8,
    /// How many chunks it adds to the one before, and how many of that it leaves out.
    pub(super) added: Level,
    pub(super) dropped: Level,
    pub(super) shared: Level,
    /// Its chunks, up to what fits.
    pub(super) len: u16,
}

impl Turn {
    /// The turn that comes `gap` after this one, and shares its first `known` chunks.
    pub(super) fn next(&self, gap: u64, known: usize, len: usize) -> Self {
        let gap = span_of(gap) * 4 + 1;
        let pace = if self.pace == 0 { gap } else { (usize::from(self.pace) * 3 + gap + 2) / 4 };
        let dropped = level(usize::from(self.len).saturating_sub(known));
        let (number, added) = (self.number.saturating_add(1), level(len - known));
        Self { number, pace: pace as u8, added, dropped, ..*self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Visit {
    pub(super) at: u64,
    /// Otherwise it is a store that no lookup came before.
    pub(super) is_lookup: bool,
    /// The fingerprint of one of its chunks, picked at random. The visit is reused when that chunk is.
    pub(super) probe: u32,
    /// The span of age in which it was.
    pub(super) reused: Option<u8>,
    pub(super) part: Part,
    pub(super) len: Level,
    /// How long its chunks had been unused, and how often they had been used.
    pub(super) gap: Level,
    pub(super) uses: Level,
    pub(super) turn: Turn,
}

impl Visit {
    /// Its part, and for each measure whether it applies and how far it is from the usual.
    pub(super) fn inputs(&self) -> Inputs {
        let Turn { number, pace, added, dropped, shared, len } = self.turn;
        let of = |count: usize| if count == 0 { 0.0 } else { f32::from(level(count)) };
        let uses = if self.part == Part::Shared { self.uses } else { 0 };
        let measures: [(f32, f32, f32); MEASURES] = [
            (of(number.into()), 4.0, 0.4),
            (added.into(), 4.0, 0.25),
            (dropped.into(), 1.0, 0.2),
            (f32::from(pace) / 4.0, 21.0, 0.3),
            (self.gap.into(), 21.0, 0.25),
            (of(len.into()), 9.0, 0.3),
            (self.len.into(), 7.0, 0.15),
            (shared.into(), 3.0, 0.15),
            (uses.into(), 6.0, 0.3),
        ];
        let mut inputs = [0.0; INPUTS];
        inputs[self.part as usize] = 1.0;
        for (pair, (value, usual, scale)) in inputs[PARTS..].chunks_mut(2).zip(measures) {
            if value != 0.0 {
                pair.copy_from_slice(&[0.8, (value - usual) * scale]);
            }
        }
        inputs
    }
}
