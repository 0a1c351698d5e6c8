//! The keys of one prompt, for all its layer groups and ranks or for one of them.

use std::{ops::Range, sync::Arc};

use kvrack_backend::{Error, Key, Result};

use super::{Group, MAX_GROUPS, MAX_RANKS, MAX_TOKENS, Namespace, Owner, key_after};
use crate::chunk::take;

/// Which of the ranks of a chunk a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shard {
    pub(crate) rank: u16,
    pub(crate) ranks: u16,
}

impl Shard {
    pub(crate) const ONLY: Self = Self { rank: 0, ranks: 1 };

    /// The keys of all ranks of the chunk, given this one's.
    pub(crate) fn siblings(self, key: Key) -> impl Iterator<Item = Key> {
        (0..self.ranks).map(move |rank| offset(key, 0, rank ^ self.rank))
    }
}

/// Keys are uniform, so flipping a few bits gives each part keys of its own with no more hashing,
/// and lets any rank of a chunk find the others.
pub(crate) fn offset(key: Key, group: u8, rank: u16) -> Key {
    let mut bytes = *key.as_bytes();
    let [low, high] = rank.to_le_bytes();
    bytes[29..].iter_mut().zip([group, low, high]).for_each(|(byte, bits)| *byte ^= bits);
    Key::new(bytes)
}

/// The keys of one prompt's chunks, in order. A clone shares them.
///
/// Where a namespace has several layer groups or ranks, a lookup takes the whole chain, and stores
/// and loads take a [`part`](Self::part) of it.
#[derive(Clone, Debug)]
pub struct Chain {
    pub(crate) namespace: Namespace,
    keys: Arc<[Key]>,
    linked: bool,
    /// The group and the rank.
    part: Option<(u8, u16)>,
}

impl Chain {
    pub(super) fn new(namespace: &Namespace, keys: Arc<[Key]>, linked: bool) -> Self {
        let part = matches!(*namespace.groups, [Group { ranks: 1, .. }]).then_some((0, 0));
        Self { namespace: namespace.clone(), keys, linked, part }
    }

    /// The keys.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// The number of chunks.
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Whether there is no chunk.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Where it comes from.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Its first `chunks` chunks, or all if there are fewer.
    #[must_use]
    pub fn prefix(&self, chunks: usize) -> Self {
        match self.keys.get(..chunks).filter(|keys| keys.len() < self.len()) {
            Some(keys) => Self { keys: keys.into(), ..self.clone() },
            None => self.clone(),
        }
    }

    /// The same chunks, for one layer group on one rank.
    pub fn part(&self, group: usize, rank: usize) -> Result<Self> {
        let groups = &self.namespace.groups;
        if groups.get(group).is_none_or(|group| rank >= group.ranks.into()) {
            let ranks: Vec<_> = groups.iter().map(|group| group.ranks).collect();
            let message = format!(
                "there is no rank {rank} in group {group}; the groups have {ranks:?} ranks"
            );
            return Err(Error::input(message));
        }
        let (group, rank, (old_group, old_rank)) =
            (group as u8, rank as u16, self.part.unwrap_or_default());
        let keys = self.keys.iter().map(|key| offset(*key, group ^ old_group, rank ^ old_rank));
        Ok(Self { keys: keys.collect(), part: Some((group, rank)), ..self.clone() })
    }

    /// Refuses a chain that stands for several parts, and a range that is not within it.
    pub(crate) fn check_part(&self, range: &Range<usize>) -> Result<()> {
        if self.part.is_none() {
            return Err(Error::input("the chain has several groups or ranks; take one part of it"));
        }
        self.keys.get(range.clone()).map(drop).ok_or_else(|| {
            Error::input(format!("chunks {range:?} are not within a chain of {}", self.len()))
        })
    }

    /// The groups that a lookup asks for. Their keys are this chain's, [`offset`] by their position
    /// here and by each rank.
    pub(crate) fn groups(&self) -> Vec<Group> {
        match self.part {
            Some((group, _)) => {
                vec![Group { ranks: 1, ..self.namespace.groups[usize::from(group)] }]
            }
            None => self.namespace.groups.to_vec(),
        }
    }

    pub(crate) fn shard(&self) -> Shard {
        let (group, rank) = self.part.unwrap_or_default();
        Shard { rank, ranks: self.namespace.groups[usize::from(group)].ranks }
    }

    /// Whether each chunk is of use only with all before it, as a window's or a state's is not.
    pub(crate) fn needs_prefix(&self) -> bool {
        let (group, _) = self.part.unwrap_or_default();
        self.linked && self.namespace.groups[usize::from(group)].window.is_none()
    }

    /// The chunk without which the one at `index` is of no use.
    pub(crate) fn parent(&self, index: usize) -> Option<Key> {
        self.keys.get(index.checked_sub(1)?).copied().filter(|_| self.needs_prefix())
    }
}

/// The first `chunks` chunks of a chain of tokens, and then one for `tail`, unless that is empty.
/// It may have fewer tokens than a chunk.
pub fn with_tail(chain: &Chain, chunks: usize, tail: &[u32]) -> Chain {
    let keys = chain.keys.get(..chunks).unwrap_or(&chain.keys);
    let parent = *keys.last().unwrap_or(&chain.namespace.root);
    let last = (!tail.is_empty()).then(|| key_after(parent, tail));
    Chain { keys: keys.iter().copied().chain(last).collect(), ..chain.clone() }
}

/// The chain as bytes, for another process. The namespace's fields are left out.
pub fn encode(chain: &Chain) -> Vec<u8> {
    let Namespace { root, owner, chunk_tokens, groups, .. } = &chain.namespace;
    let (group, rank) = chain.part.unwrap_or_default();
    let flags = u8::from(chain.linked) | u8::from(chain.part.is_some()) << 1;
    let mut bytes = Vec::with_capacity(128 + 32 * chain.len());
    bytes.extend(root.as_bytes());
    bytes.extend([owner.model, owner.tenant].map(u64::to_le_bytes).as_flattened());
    bytes.extend((*chunk_tokens as u32).to_le_bytes());
    bytes.extend([flags, group]);
    bytes.extend([rank, groups.len() as u16].map(u16::to_le_bytes).as_flattened());
    for group in groups.iter() {
        bytes.extend((group.window.unwrap_or(0) as u32).to_le_bytes());
        bytes.extend(group.ranks.to_le_bytes());
    }
    chain.keys.iter().for_each(|key| bytes.extend(key.as_bytes()));
    bytes
}

/// The chain that [`encode`] gave these bytes for.
pub fn decode(bytes: &[u8]) -> Result<Chain> {
    read(bytes).ok_or_else(|| Error::input(format!("these {} bytes are no chain", bytes.len())))
}

fn read(mut rest: &[u8]) -> Option<Chain> {
    let rest = &mut rest;
    let root = Key::new(take(rest)?);
    let owner =
        Owner { model: u64::from_le_bytes(take(rest)?), tenant: u64::from_le_bytes(take(rest)?) };
    let chunk_tokens = u32::from_le_bytes(take(rest)?) as usize;
    let ([flags, group], rank) = (take(rest)?, u16::from_le_bytes(take(rest)?));
    let count = u16::from_le_bytes(take(rest)?);
    let read_group = |_| {
        let window = Some(u32::from_le_bytes(take(rest)?) as usize).filter(|window| *window > 0);
        let ranks = u16::from_le_bytes(take(rest)?);
        (1..=MAX_RANKS).contains(&ranks.into()).then_some(Group { window, ranks })
    };
    let groups: Arc<[Group]> = (0..count).map(read_group).collect::<Option<_>>()?;
    let (keys, []) = rest.as_chunks() else { return None };
    let is_valid = chunk_tokens > 0
        && keys.len().max(1).saturating_mul(chunk_tokens) <= MAX_TOKENS
        && groups.len() <= MAX_GROUPS
        && rank < groups.get(usize::from(group))?.ranks;
    let namespace = Namespace { root, owner, chunk_tokens, groups, fields: Arc::default() };
    let keys = keys.iter().copied().map(Key::new).collect();
    let part = (flags & 2 != 0).then_some((group, rank));
    is_valid.then_some(Chain { namespace, keys, linked: flags & 1 != 0, part })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_comes_back_from_its_bytes_and_no_change_to_them_panics() {
        let namespace = Namespace::builder("m").chunk_tokens(1).group(None, 2).group(Some(1), 3);
        let whole = namespace.build().unwrap().chain(&[1, 2]).unwrap();
        for chain in [whole.part(1, 2).unwrap(), whole] {
            let (bytes, back) = (encode(&chain), decode(&encode(&chain)).unwrap());
            assert_eq!(
                (encode(&back), back.keys(), back.groups()),
                (bytes.clone(), chain.keys(), chain.groups())
            );
            for at in 0..bytes.len() {
                let mut changed = bytes.clone();
                changed[at] ^= 0xff;
                let chains = [decode(&changed), decode(&bytes[..at])].into_iter().flatten();
                chains.for_each(|chain| {
                    assert!(chain.shard().ranks > 0 && !chain.groups().is_empty())
                });
            }
        }
    }
}
