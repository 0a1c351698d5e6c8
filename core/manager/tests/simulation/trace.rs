//! The latest steps of a seed, which a failure prints.

use std::{
    collections::VecDeque,
    fmt::{self, Write},
    hash::{DefaultHasher, Hasher},
};

use crate::world::Millis;

pub(crate) struct Trace {
    lines: VecDeque<String>,
    limit: usize,
    hasher: DefaultHasher,
}

impl Trace {
    pub(crate) fn new(limit: usize) -> Self {
        Self { lines: VecDeque::new(), limit, hasher: DefaultHasher::new() }
    }

    pub(crate) fn push(&mut self, now: Millis, step: fmt::Arguments<'_>) {
        let is_full = self.lines.len() == self.limit;
        let mut line = self.lines.pop_front_if(|_| is_full).unwrap_or_default();
        line.clear();
        write!(line, "{now:>7} ms  {step}").unwrap();
        self.hasher.write(line.as_bytes());
        self.lines.push_back(line);
    }

    /// A hash of every step so far. Two runs that took the same steps have the same.
    pub(crate) fn digest(&self) -> u64 {
        self.hasher.finish()
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
