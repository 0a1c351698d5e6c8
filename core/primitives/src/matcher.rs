//! Finds runs of tokens in a prompt, in linear time.

use std::{iter, ops::Range};

use kvrack_backend::{Error, Result};

/// So many tokens are compared at once, in vectors, while no match is under way.
const BLOCK: usize = 32;

/// Finds every place where a pattern starts.
#[derive(Clone, Debug)]
pub struct ParallelPatternMatcher {
    pattern: Vec<i32>,
    /// For each length matched so far, the longest shorter match that ends at the same place.
    fallback: Vec<usize>,
}

impl ParallelPatternMatcher {
    /// An empty pattern is an error.
    pub fn new(pattern: &[i32]) -> Result<Self> {
        if pattern.is_empty() {
            return Err(Error::input("the pattern is empty; give at least one token"));
        }
        let mut matcher = Self { pattern: pattern.into(), fallback: vec![0, 0] };
        for (matched, token) in pattern.iter().enumerate().skip(1) {
            matcher.fallback.push(matcher.step(matcher.fallback[matched], *token));
        }
        Ok(matcher)
    }

    /// The starts in `data`, ascending, overlaps included.
    pub fn matches(&self, data: &[i32]) -> impl Iterator<Item = usize> {
        let (mut at, mut matched) = (0, 0);
        iter::from_fn(move || {
            loop {
                if matched == 0 {
                    at += position(&data[at..], self.pattern[0])?;
                }
                matched = self.step(matched, *data.get(at)?);
                at += 1;
                if matched == self.pattern.len() {
                    return Some(at - matched);
                }
            }
        })
    }

    /// How much of the pattern is matched after one more token.
    fn step(&self, mut matched: usize, token: i32) -> usize {
        while matched > 0 && self.pattern.get(matched) != Some(&token) {
            matched = self.fallback[matched];
        }
        matched + usize::from(self.pattern[matched] == token)
    }

    /// The first match that begins at `from` or later.
    fn first(&self, data: &[i32], from: usize) -> Option<Range<usize>> {
        let start = from + self.matches(&data[from..]).next()?;
        Some(start..start + self.pattern.len())
    }
}

fn position(data: &[i32], token: i32) -> Option<usize> {
    // With no early exit within a block, the compiler makes vectors of it.
    let lacks =
        |block: &&[i32; BLOCK]| !block.iter().fold(false, |any, each| any | (*each == token));
    let skipped = BLOCK * data.as_chunks().0.iter().take_while(lacks).count();
    Some(skipped + data[skipped..].iter().position(|each| *each == token)?)
}

/// Finds the spans between two markers.
#[derive(Clone, Debug)]
pub struct RangePatternMatcher {
    start: ParallelPatternMatcher,
    end: ParallelPatternMatcher,
}

impl RangePatternMatcher {
    /// A pattern that is empty or longer than 5 is an error.
    pub fn new(start: &[i32], end: &[i32]) -> Result<Self> {
        let marker = |name, pattern: &[i32]| match pattern.len() {
            1..=5 => ParallelPatternMatcher::new(pattern),
            len => Err(Error::input(format!("the {name} pattern has {len} tokens; give 1 to 5"))),
        };
        Ok(Self { start: marker("start", start)?, end: marker("end", end)? })
    }

    /// The spans in `data`, with their markers. Each runs from a start to the first end that begins
    /// after it, and the search goes on from there, so they never overlap.
    pub fn matches(&self, data: &[i32]) -> impl Iterator<Item = Range<usize>> {
        let span = |from| {
            let start = self.start.first(data, from)?;
            Some(start.start..self.end.first(data, start.end)?.end)
        };
        iter::successors(span(0), move |last| span(last.end))
    }
}
