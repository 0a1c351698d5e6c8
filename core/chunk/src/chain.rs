//! The keys of one prompt, for all its layer groups and ranks or for one of them.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use kvrack_backend::{Error, Key, Result};

use crate::{
    hash::{Domain, hash, key_after},
    namespace::{Group, Namespace, check_field, check_prompt},
};

/// Which of the ranks of a chunk a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    /// This one.
    pub rank: u16,
    /// How many there are.
    pub ranks: u16,
}

impl Shard {
    /// That of a chunk with one rank.
    pub const ONLY: Self = Self { rank: 0, ranks: 1 };

    /// The keys of all ranks of the chunk, given this one's.
    pub fn siblings(self, key: Key) -> impl Iterator<Item = Key> {
        (0..self.ranks).map(move |rank| offset(key, 0, rank ^ self.rank))
    }
}

/// Keys are uniform, so flipping a few bits gives each part keys of its own with no more hashing,
/// and lets any rank of a chunk find the others.
pub fn offset(key: Key, group: u8, rank: u16) -> Key {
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
    pub(crate) keys: Arc<[Key]>,
    pub(crate) linked: bool,
    /// The group and the rank.
    pub(crate) part: Option<(u8, u16)>,
    pub(crate) is_handover: bool,
    pub(crate) node: Option<u32>,
}

impl Namespace {
    /// A key for each full chunk of a prompt. Each depends on all tokens up to its end.
    pub fn chain(&self, tokens: &[u32]) -> Result<Chain> {
        check_prompt(tokens.len())?;
        let keys = tokens.chunks_exact(self.chunk_tokens).scan(self.root, |key, chunk| {
            *key = key_after(*key, chunk);
            Some(*key)
        });
        Ok(Chain::new(self, keys.collect(), true))
    }

    /// A key for each of an engine's own hashes, which stand for one chunk each.
    pub fn chain_of_hashes<H: AsRef<[u8]>>(
        &self,
        hashes: impl IntoIterator<Item = H>,
    ) -> Result<Chain> {
        self.keys_of(Domain::BlockHash, hashes, true)
    }

    /// A key for each name, for chunks that do not depend on one another.
    pub fn opaque<K: AsRef<[u8]>>(&self, names: impl IntoIterator<Item = K>) -> Result<Chain> {
        self.keys_of(Domain::Opaque, names, false)
    }

    fn keys_of(
        &self,
        domain: Domain,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
        linked: bool,
    ) -> Result<Chain> {
        let mut keys: Vec<Key> = Vec::new();
        for name in names {
            check_prompt((keys.len() + 1) * self.chunk_tokens)?;
            check_field("a chunk's name", name.as_ref())?;
            let before = keys.last().filter(|_| linked).unwrap_or(&self.root);
            keys.push(Key::new(hash(domain, &[before.as_bytes(), name.as_ref()])));
        }
        Ok(Chain::new(self, keys.into(), linked))
    }
}

impl Chain {
    fn new(namespace: &Namespace, keys: Arc<[Key]>, linked: bool) -> Self {
        let part = matches!(*namespace.groups, [Group { ranks: 1, .. }]).then_some((0, 0));
        Self { namespace: namespace.clone(), keys, linked, part, is_handover: false, node: None }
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

    /// The same chunks, which another engine is about to load. RAM takes them whatever its policy
    /// says, and keeps them and the chunks before them for a short time.
    #[doc(hidden)]
    #[must_use]
    pub fn for_handover(self) -> Self {
        Self { is_handover: true, ..self }
    }

    /// Whether it is [for a handover](Self::for_handover).
    #[doc(hidden)]
    pub fn is_handover(&self) -> bool {
        self.is_handover
    }

    /// The same chunks, for a device on this NUMA node. Their buffers are then placed there, instead
    /// of on the node of the calling thread.
    #[doc(hidden)]
    #[must_use]
    pub fn near(self, node: Option<u32>) -> Self {
        Self { node, ..self }
    }

    /// What it was said to be [near](Self::near).
    #[doc(hidden)]
    pub fn node(&self) -> Option<u32> {
        self.node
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
    #[doc(hidden)]
    pub fn check_part(&self, range: &Range<usize>) -> Result<()> {
        if self.part.is_none() {
            return Err(Error::input("the chain has several groups or ranks; take one part of it"));
        }
        self.keys.get(range.clone()).map(drop).ok_or_else(|| {
            Error::input(format!("chunks {range:?} are not within a chain of {}", self.len()))
        })
    }

    /// The groups that a lookup asks for. Their keys are this chain's, [`offset`] by their position
    /// here and by each rank.
    #[doc(hidden)]
    pub fn groups(&self) -> Vec<Group> {
        match self.part {
            Some((group, _)) => {
                vec![Group { ranks: 1, ..self.namespace.groups[usize::from(group)] }]
            }
            None => self.namespace.groups.to_vec(),
        }
    }

    #[doc(hidden)]
    pub fn shard(&self) -> Shard {
        let (group, rank) = self.part.unwrap_or_default();
        Shard { rank, ranks: self.namespace.groups[usize::from(group)].ranks }
    }

    /// Whether this is the one part of each chunk that counts its tokens as loaded: rank 0 of the
    /// first group with full attention, of which a hit loads every chunk.
    #[doc(hidden)]
    pub fn stands_for_its_tokens(&self) -> bool {
        let full = self.namespace.groups.iter().position(|group| group.window.is_none());
        self.part == Some((full.unwrap_or(0) as u8, 0))
    }

    /// Whether each key depends on the one before it, as those of a prompt do.
    #[doc(hidden)]
    pub fn is_linked(&self) -> bool {
        self.linked
    }

    /// Whether each chunk is of use only with all before it, as a window's or a state's is not.
    #[doc(hidden)]
    pub fn needs_prefix(&self) -> bool {
        let (group, _) = self.part.unwrap_or_default();
        self.linked && self.namespace.groups[usize::from(group)].window.is_none()
    }

    /// The chunk without which the one at `index` is of no use.
    #[doc(hidden)]
    pub fn parent(&self, index: usize) -> Option<Key> {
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

/// A decoded chain with the `fields` of its namespace again, which a server shows in its status.
pub fn with_fields(chain: Chain, fields: BTreeMap<String, String>) -> Chain {
    Chain { namespace: Namespace { fields: Arc::new(fields), ..chain.namespace }, ..chain }
}

/// One step of [`Namespace::chain_of_hashes`]: the key for `block_hash`, after the key `before`.
pub fn key_of_hash(namespace: &Namespace, before: Option<Key>, block_hash: &[u8; 32]) -> Key {
    Key::new(hash(Domain::BlockHash, &[before.unwrap_or(namespace.root).as_bytes(), block_hash]))
}

/// The chain of `keys`, which are known already. They are those of a prompt from chunk `first` on.
///
/// Unless `first` is 0, the first key only names the parent of the second. Do not store it, since
/// the chain does not have its parent.
pub fn chain_of_keys(namespace: &Namespace, first: usize, keys: &[Key]) -> Result<Chain> {
    check_prompt(first.saturating_add(keys.len()).saturating_mul(namespace.chunk_tokens))?;
    Ok(Chain::new(namespace, keys.into(), true))
}

/// What [`Namespace::chain_of_hashes`] gives for the rest of a prompt, after the key `before`.
pub fn chain_after(namespace: &Namespace, before: Option<Key>, ids: &[u64]) -> Result<Chain> {
    let namespace = Namespace { root: before.unwrap_or(namespace.root), ..namespace.clone() };
    namespace.chain_of_hashes(ids.iter().map(|id| id.to_le_bytes()))
}
