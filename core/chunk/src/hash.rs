//! The hashes behind keys and owners.

use kvrack_backend::Key;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The first byte that is hashed, so that no input of one kind can pass for one of another.
#[derive(Clone, Copy)]
pub(crate) enum Domain {
    Namespace = 1,
    Tokens = 2,
    BlockHash = 3,
    Opaque = 4,
    Model = 5,
    Tenant = 6,
}

pub(crate) fn hash(domain: Domain, parts: &[&[u8]]) -> [u8; 32] {
    let mut digest = Sha256::new_with_prefix([domain as u8]);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize().into()
}

/// Whose a chunk is: the two things that a clear can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner {
    /// The id of its model's name.
    pub model: u64,
    /// The id of its salt.
    pub tenant: u64,
}

impl Owner {
    /// The id of the model with this name.
    pub fn model_id(model: &[u8]) -> u64 {
        short(hash(Domain::Model, &[model]))
    }

    /// The id of the tenant with this salt.
    pub fn tenant_id(salt: &[u8]) -> u64 {
        short(hash(Domain::Tenant, &[salt]))
    }

    /// The clears that take its chunks.
    pub fn targets(self) -> [Target; 3] {
        [Target::All, Target::Model(self.model), Target::Tenant(self.tenant)]
    }
}

/// What a clear takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// Everything.
    All,
    /// The chunks of the model with this id.
    Model(u64),
    /// The chunks of the tenant with this id.
    Tenant(u64),
}

/// The key of the chunk with these tokens that follows `parent`.
pub fn key_after(parent: Key, tokens: &[u32]) -> Key {
    const { assert!(cfg!(target_endian = "little"), "keys hash tokens as little-endian") };
    Key::new(hash(Domain::Tokens, &[parent.as_bytes(), bytemuck::cast_slice(tokens)]))
}

fn short(hash: [u8; 32]) -> u64 {
    u64::from_le_bytes(hash.as_chunks().0[0])
}
