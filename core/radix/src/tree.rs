//! A radix tree of the records that can follow one page. It is at most a page's tokens deep.

use std::{collections::BTreeMap, mem};

use kvrack_backend::Key;

/// Every node but the root has a record, or at least two children.
#[derive(Default)]
pub(crate) struct Node {
    /// The run of tokens that leads here.
    edge: Vec<u32>,
    /// The record whose tokens end here.
    record: Option<Key>,
    /// By the first token of their edges.
    children: BTreeMap<u32, Node>,
}

/// How many leading tokens two runs share.
pub(crate) fn shared(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}

impl Node {
    pub(crate) fn is_empty(&self) -> bool {
        self.record.is_none() && self.children.is_empty()
    }

    /// Enters a record whose tokens go on with `tokens` from here, and says whether it is new.
    pub(crate) fn insert(&mut self, tokens: &[u32], key: Key) -> bool {
        let Some(first) = tokens.first() else { return self.record.replace(key).is_none() };
        let leaf = || Self { edge: tokens.into(), ..Self::default() };
        let child = self.children.entry(*first).or_insert_with(leaf);
        let common = shared(&child.edge, tokens);
        if let Some(&next) = child.edge.get(common) {
            let (record, children) = (child.record.take(), mem::take(&mut child.children));
            let lower = Self { edge: child.edge.split_off(common), record, children };
            child.children.insert(next, lower);
        }
        child.insert(&tokens[common..], key)
    }

    /// The key and the tokens of a `wanted` record that shares the most leading tokens with
    /// `tokens`, and at least one.
    pub(crate) fn best(
        &self,
        tokens: &[u32],
        wanted: &impl Fn(&Key) -> bool,
    ) -> Option<(Key, Vec<u32>)> {
        let child = self.children.get(tokens.first()?)?;
        let deeper = tokens.strip_prefix(&*child.edge).and_then(|rest| child.best(rest, wanted));
        let (key, rest) = deeper.or_else(|| child.any(wanted))?;
        Some((key, [&*child.edge, &rest].concat()))
    }

    /// A `wanted` record here or below, and its tokens from here on.
    fn any(&self, wanted: &impl Fn(&Key) -> bool) -> Option<(Key, Vec<u32>)> {
        let below = |child: &Self| {
            child.any(wanted).map(|(key, rest)| (key, [&*child.edge, &rest].concat()))
        };
        let here = self.record.filter(wanted).map(|key| (key, Vec::new()));
        here.or_else(|| self.children.values().find_map(below))
    }

    /// Takes out the record with these tokens, and says whether there was one.
    pub(crate) fn remove(&mut self, tokens: &[u32]) -> bool {
        let Some(first) = tokens.first() else { return self.record.take().is_some() };
        let Some(child) = self.children.get_mut(first) else { return false };
        let removed = tokens.strip_prefix(&*child.edge).is_some_and(|rest| child.remove(rest));
        if !child.tidy() {
            self.children.remove(first);
        }
        removed
    }

    /// Takes out the records that are not to `keep`, and says how many are left.
    pub(crate) fn retain(&mut self, keep: &impl Fn(&Key) -> bool) -> usize {
        self.record = self.record.filter(keep);
        let mut left = usize::from(self.record.is_some());
        self.children.retain(|_, child| {
            left += child.retain(keep);
            child.tidy()
        });
        left
    }

    /// Undoes a split that is no longer needed, and says whether the node itself is.
    fn tidy(&mut self) -> bool {
        if self.record.is_none()
            && self.children.len() == 1
            && let Some((_, only)) = self.children.pop_first()
        {
            self.edge.extend(only.edge);
            (self.record, self.children) = (only.record, only.children);
        }
        !self.is_empty()
    }
}
