//! How an engine is spread over ranks, and which of them hold the same bytes.

use std::fmt;

use kvrack_backend::{Error, Result};

use super::group::{Group, Sharding};

const MAX_RANKS: usize = 1024;

/// An engine's ranks. They are numbered by pipeline stage, and within it by tensor rank.
#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    tensor: usize,
    pipeline: usize,
    context: usize,
    interleave: usize,
}

impl Ranks {
    /// `tensor` ranks in each of `pipeline` stages.
    pub fn new(tensor: usize, pipeline: usize) -> Self {
        Self { tensor, pipeline, context: 1, interleave: 1 }
    }

    /// Decode context parallelism: each run of `ranks` neighbouring tensor ranks deals out the
    /// tokens among itself, `interleave` at a time.
    #[must_use]
    pub fn with_decode_context(self, ranks: usize, interleave: usize) -> Self {
        Self { context: ranks, interleave: if ranks > 1 { interleave } else { 1 }, ..self }
    }

    pub(super) fn count(&self) -> usize {
        self.tensor.saturating_mul(self.pipeline)
    }

    pub(super) fn check(&self, groups: &[Group]) -> Result<()> {
        let Self { tensor, context, interleave, .. } = *self;
        if !(1..=MAX_RANKS).contains(&self.count()) {
            let message = format!("{self} is {} ranks; give 1 to {MAX_RANKS}", self.count());
            return Err(Error::input(message));
        }
        if !tensor.is_multiple_of(context) {
            return Err(Error::input(format!(
                "{context} decode context ranks do not divide the {tensor} tensor ranks; give a \
                 divisor, such as {}",
                greatest_common_divisor(tensor, context)
            )));
        }
        if let Some(odd) = groups.iter().find(|group| !tensor.is_multiple_of(group.replicas)) {
            return Err(Error::input(format!(
                "{} replicas do not divide the {tensor} tensor ranks; give a divisor, such as 1",
                odd.replicas
            )));
        }
        let sharded = groups.iter().filter(|group| group.context_sharded);
        let block = sharded.map(|group| group.block_tokens).fold(0, greatest_common_divisor);
        if !block.is_multiple_of(interleave) {
            return Err(Error::input(format!(
                "an interleave of {interleave} tokens does not divide the attention block of \
                 {block}; give a divisor, such as {}",
                greatest_common_divisor(block, interleave)
            )));
        }
        Ok(())
    }

    /// How many ranks a group's tokens are dealt out to.
    pub(super) fn dealt(&self, group: &Group) -> usize {
        if group.context_sharded { self.context } else { 1 }
    }

    pub(super) fn sharding(&self, group: &Group) -> Sharding {
        let dealt = self.dealt(group);
        let run = if group.replicas.is_multiple_of(dealt) { group.replicas } else { dealt };
        Sharding { run, distinct: dealt }
    }
}

/// Part of every key.
impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp {} pp {}", self.tensor, self.pipeline)?;
        match self.context {
            1 => Ok(()),
            ranks => write!(f, " dcp {ranks} interleave {}", self.interleave),
        }
    }
}

pub(super) fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
