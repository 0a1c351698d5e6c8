//! The key under which a shared store has a chunk's record.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0 to 3, 4 to 7 | The low halves of the model's and the tenant's ids, big-endian |
//! | 8 | The version of the header |
//! | 9 to 31 | Those of the chunk's key |
//!
//! So a clear needs only names, and no host meets a record of a version that it cannot read.
//! The header's checksum is over the chunk's whole key.

use kvrack_backend::{Key, KeyFilter};

use crate::hash::{Owner, Target};

const LOW_HALF: u64 = u32::MAX as u64;

/// The key of the record of `owner`'s chunk in a shared store that neither compresses nor encrypts.
pub fn shared_key(key: Key, owner: Owner) -> Key {
    name(key, owner, 1)
}

pub(crate) fn name(key: Key, owner: Owner, version: u16) -> Key {
    let mut bytes = *key.as_bytes();
    bytes[..8].copy_from_slice(&(owner.model << 32 | owner.tenant & LOW_HALF).to_be_bytes());
    bytes[8] = version as u8;
    Key::new(bytes)
}

/// The records that a clear of `target` takes, of every version.
pub(crate) fn filter(target: Target) -> KeyFilter {
    match target {
        Target::All => KeyFilter { mask: 0, bits: 0 },
        Target::Model(model) => KeyFilter { mask: !LOW_HALF, bits: model << 32 },
        Target::Tenant(tenant) => KeyFilter { mask: LOW_HALF, bits: tenant & LOW_HALF },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_laid_out_as_documented() {
        let owner = Owner { model: 0xffff_ffff_0102_0304, tenant: 0xffff_ffff_0506_0708 };
        let key = shared_key(Key::new([0xaa; 32]), owner);
        assert_eq!(key.to_string(), format!("010203040506070801{}", "aa".repeat(23)));
    }
}
