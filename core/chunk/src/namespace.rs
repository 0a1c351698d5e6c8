//! All but the tokens that decides a chunk's key.

use std::{collections::BTreeMap, sync::Arc};

use kvrack_backend::{Error, Key, Result};

use crate::hash::{Domain, Owner, hash};

pub(crate) const MAX_GROUPS: usize = 256;
pub(crate) const MAX_RANKS: usize = 1024;
const MAX_FIELD: usize = 64 << 10;
pub(crate) const MAX_TOKENS: usize = 16 << 20;
/// The root of a [transient](Namespace::transient) namespace starts with this, in place of its hash.
const TRANSIENT: [u8; 12] = *b"kvrack: RAM ";

/// Layers whose KV is stored together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    /// How many chunks before a prefix's end it needs. `None` is all.
    pub window: Option<usize>,
    /// Whether it needs only the chunks since the last multiple of its window.
    pub is_local: bool,
    /// How many ranks hold a share of it.
    pub ranks: u16,
}

/// All but the tokens that decides what a chunk's bytes are, and who may have them.
///
/// ```
/// # use kvrack_chunk::Namespace;
/// let namespace = Namespace::builder("llama").dtype("bf16").salt("tenant-a").build()?;
/// assert_eq!(namespace.chain(&[7; 600])?.len(), 2);
/// # Ok::<(), kvrack_backend::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Namespace {
    #[doc(hidden)]
    pub root: Key,
    #[doc(hidden)]
    pub owner: Owner,
    pub(crate) chunk_tokens: usize,
    /// At least one.
    pub(crate) groups: Arc<[Group]>,
    pub(crate) fields: Arc<BTreeMap<String, String>>,
}

/// The fields of a [`Namespace`]. Their order does not matter, and an empty one is as one not set.
#[derive(Clone)]
#[must_use]
pub struct NamespaceBuilder {
    fields: BTreeMap<String, Vec<u8>>,
    chunk_tokens: usize,
    /// The window of each, whether it is local, and its ranks.
    groups: Vec<(Option<usize>, bool, usize)>,
}

impl NamespaceBuilder {
    /// The version of the weights.
    pub fn revision(self, revision: &str) -> Self {
        self.set("revision", revision)
    }

    /// The type of the KV's elements.
    pub fn dtype(self, dtype: &str) -> Self {
        self.set("dtype", dtype)
    }

    /// How the KV is arranged within a chunk.
    pub fn layout(self, layout: &str) -> Self {
        self.set("layout", layout)
    }

    /// The LoRA adapter.
    pub fn adapter(self, adapter: &str) -> Self {
        self.set("adapter", adapter)
    }

    /// What keeps one tenant's chunks from all others. Only a hash of it is stored.
    pub fn salt(self, salt: impl AsRef<[u8]>) -> Self {
        self.set("salt", salt)
    }

    /// The tokens in a chunk: 256 unless set.
    pub fn chunk_tokens(self, chunk_tokens: usize) -> Self {
        Self { chunk_tokens, ..self }
    }

    /// Adds a group of layers, which this many ranks hold a share of each. `window` is how many
    /// chunks before the end of a prefix it needs: `None` for full attention, and 1 for recurrent
    /// state. Without any, there is one group of full attention on one rank.
    pub fn group(mut self, window: Option<usize>, ranks: usize) -> Self {
        self.groups.push((window, false, ranks));
        self
    }

    /// Adds a group that needs the chunks since the last multiple of `period`.
    #[doc(hidden)]
    pub fn local_group(mut self, period: usize, ranks: usize) -> Self {
        self.groups.push((Some(period), true, ranks));
        self
    }

    /// Anything else that changes the KV. Its name cannot clash with the fields above.
    pub fn field(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.set(&format!("field.{name}"), value)
    }

    /// Checks the fields and hashes them.
    pub fn build(mut self) -> Result<Namespace> {
        let groups = self.checked_groups()?;
        if *groups != [Group { window: None, is_local: false, ranks: 1 }] {
            let describe = |Group { window, is_local, ranks }: &Group| match window {
                None => format!("full on {ranks}"),
                Some(period) if *is_local => format!("local {period} on {ranks}"),
                Some(window) => format!("window {window} on {ranks}"),
            };
            self = self.set("groups", groups.iter().map(describe).collect::<Vec<_>>().join(", "));
        }
        let chunk_tokens = self.chunk_tokens;
        if !(1..=MAX_TOKENS).contains(&chunk_tokens) {
            let message = format!("chunk_tokens is {chunk_tokens}; give 1 to {MAX_TOKENS}");
            return Err(Error::input(message));
        }
        let field = |name| self.fields.get(name).map_or(&[][..], Vec::as_slice);
        if field("model").is_empty() {
            return Err(Error::input("the model's name is empty; name it, to keep models apart"));
        }
        let mut encoded = (chunk_tokens as u64).to_le_bytes().to_vec();
        for (name, value) in self.fields.iter().filter(|(_, value)| !value.is_empty()) {
            for part in [name.as_bytes(), value] {
                check_field(name, part)?;
                encoded.extend((part.len() as u32).to_le_bytes());
                encoded.extend(part);
            }
        }
        let owner = Owner {
            model: Owner::model_id(field("model")),
            tenant: Owner::tenant_id(field("salt")),
        };
        let shown =
            (self.fields.iter().filter(|(name, value)| *name != "salt" && !value.is_empty()))
                .map(|(name, value)| (name.clone(), String::from_utf8_lossy(value).into_owned()))
                .chain([("chunk_tokens".into(), chunk_tokens.to_string())]);
        let (root, fields) =
            (Key::new(hash(Domain::Namespace, &[&encoded])), Arc::new(shown.collect()));
        Ok(Namespace { root, owner, chunk_tokens, groups, fields })
    }

    fn checked_groups(&self) -> Result<Arc<[Group]>> {
        let check = |&(window, is_local, ranks): &(Option<usize>, bool, usize)| {
            if !(1..=MAX_RANKS).contains(&ranks) || !(1..=MAX_TOKENS).contains(&window.unwrap_or(1))
            {
                return Err(Error::input(format!(
                    "a group has {ranks} ranks and the window {window:?}; give 1 to {MAX_RANKS} \
                     ranks, and a window of at least one chunk"
                )));
            }
            Ok(Group { window, is_local, ranks: ranks as u16 })
        };
        match self.groups.len() {
            0 => [(None, false, 1)].iter().map(check).collect(),
            1..=MAX_GROUPS => self.groups.iter().map(check).collect(),
            count => {
                Err(Error::input(format!("{count} groups are over the limit of {MAX_GROUPS}")))
            }
        }
    }

    fn set(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.fields.insert(name.into(), value.as_ref().into());
        self
    }
}

/// Reads one group of the field `groups`.
fn parse_group(text: &str) -> Option<(Option<usize>, bool, usize)> {
    let (kind, ranks) = text.split_once(" on ")?;
    let window = match kind.split_once(' ') {
        Some((_, window)) => Some(window.parse().ok()?),
        None => None,
    };
    Some((window, kind.starts_with("local"), ranks.parse().ok()?))
}

/// Whether the namespace with this root is [transient](Namespace::transient).
pub fn is_transient(root: &Key) -> bool {
    root.as_bytes().starts_with(&TRANSIENT)
}

pub(crate) fn check_field(name: &str, value: &[u8]) -> Result<()> {
    match value.len() {
        ..=MAX_FIELD => Ok(()),
        len => Err(Error::input(format!("{name:.64} has {len} bytes, over the limit of 64 KiB"))),
    }
}

pub(crate) fn check_prompt(tokens: usize) -> Result<()> {
    match tokens {
        ..=MAX_TOKENS => Ok(()),
        _ => Err(Error::input(format!("the prompt is over the limit of {MAX_TOKENS} tokens"))),
    }
}

impl Namespace {
    /// Starts a namespace for this model.
    pub fn builder(model: &str) -> NamespaceBuilder {
        NamespaceBuilder { fields: [].into(), chunk_tokens: 256, groups: Vec::new() }
            .set("model", model)
    }

    /// The namespace that has these [`fields`](Self::fields), for the tenant with this salt.
    #[doc(hidden)]
    pub fn from_fields(fields: &BTreeMap<String, String>, salt: &[u8]) -> Result<Self> {
        let mut builder = Self::builder("").salt(salt);
        for (name, value) in fields {
            let unreadable = || Error::input(format!("a namespace has the {name} {value:?}"));
            match name.as_str() {
                "chunk_tokens" => builder.chunk_tokens = value.parse().map_err(|_| unreadable())?,
                "groups" => {
                    let groups: Option<_> = value.split(", ").map(parse_group).collect();
                    builder.groups = groups.ok_or_else(unreadable)?;
                }
                _ => builder = builder.set(name, value),
            }
        }
        builder.build()
    }

    /// The tokens in a chunk.
    pub fn chunk_tokens(&self) -> usize {
        self.chunk_tokens
    }

    /// How many layer groups it has.
    #[doc(hidden)]
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// A namespace of the same owner for one request, named by a `nonce`. Its chunks stay in the RAM
    /// of the host that stores them, where peers can read them, and expire after a minute.
    #[doc(hidden)]
    pub fn transient(&self, nonce: &[u8]) -> Self {
        let mut root = hash(Domain::Namespace, &[&TRANSIENT, self.root.as_bytes(), nonce]);
        root[..TRANSIENT.len()].copy_from_slice(&TRANSIENT);
        Self { root: Key::new(root), ..self.clone() }
    }

    /// Every field but the salt, for people to compare.
    pub fn fields(&self) -> &BTreeMap<String, String> {
        &self.fields
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_rebuilt_from_its_fields_and_a_salt() {
        let plain = Namespace::builder("m").dtype("bf16").field("groups", "of its own");
        let hybrid = plain.clone().group(None, 2).group(Some(3), 1).local_group(4, 8);
        for builder in [plain, hybrid.chunk_tokens(7)] {
            let namespace = builder.salt("a").build().unwrap();
            let rebuilt = Namespace::from_fields(namespace.fields(), b"a").unwrap();
            assert_eq!((rebuilt.root, rebuilt.groups), (namespace.root, namespace.groups));
        }
    }
}
