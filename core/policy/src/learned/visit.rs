//! One request's use of a run of chunks that are alike, and all that could be known of it then.

use kvrack_backend::Completion;

use super::age::span_of;

pub(super) const INPUTS: usize = PARTS + 2 * MEASURES + REPLY_INPUTS;
pub(super) const REPLY_INPUTS: usize = 3;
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
    /// The tokens of the chat up to the end of the latest reply, modulo 2¹⁶, or 0 if unknown.
    pub(super) tokens: u16,
    pub(super) reply: Reply,
}

/// What is known of a request once it has been answered. Until then it has only zeros.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reply {
    /// The span of age in which it ended.
    pub(super) ended: u8,
    /// Its tokens, and those that the prompt has added to the reply before.
    len: Level,
    message: Level,
}

impl Reply {
    pub(super) fn is_known(self) -> bool {
        self.len > 0
    }

    /// Short replies and long ones each have a slope of their own.
    fn inputs(self) -> [f32; REPLY_INPUTS] {
        let (len, message) = (f32::from(self.len), f32::from(self.message));
        let inputs = [
            (len.clamp(9.0, 13.0) - 13.0) * 0.4,
            (len.max(12.0) - 17.0) * 0.25,
            if self.message == 0 { 0.0 } else { (message - 13.0) * 0.2 },
        ];
        if self.is_known() { inputs } else { [0.0; REPLY_INPUTS] }
    }
}

impl Turn {
    /// The turn that comes `gap` after this one, and shares its first `known` chunks.
    pub(super) fn next(&self, gap: u64, known: usize, len: usize) -> Self {
        let gap = span_of(gap) * 4 + 1;
        let pace = if self.pace == 0 { gap } else { (usize::from(self.pace) * 3 + gap + 2) / 4 };
        let dropped = level(usize::from(self.len).saturating_sub(known));
        let (number, added) = (self.number.saturating_add(1), level(len - known));
        let tokens = if self.reply.is_known() { self.tokens } else { 0 };
        Self { number, pace: pace as u8, added, dropped, tokens, reply: Reply::default(), ..*self }
    }

    /// Its reply has ended, at this `age`.
    pub(super) fn complete(&mut self, request: &Completion, age: u64) {
        let added = Some((request.prompt_tokens as u16).wrapping_sub(self.tokens));
        // A prompt that is shorter than the chat so far has wrapped around.
        let added = added.filter(|added| self.tokens > 0 && *added < 1 << 15);
        self.reply = Reply {
            ended: span_of(age) as u8,
            len: level(request.output_tokens as usize),
            message: added.map_or(0, |tokens| level(tokens as usize)),
        };
        self.tokens = request.prompt_tokens.wrapping_add(request.output_tokens) as u16;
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
        let Turn { number, pace, added, dropped, shared, len, reply, .. } = self.turn;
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
        inputs[INPUTS - REPLY_INPUTS..].copy_from_slice(&reply.inputs());
        inputs
    }
}
