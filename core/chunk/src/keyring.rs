//! The keys that are derived from an operator's key files, by HKDF-SHA-256.

use std::sync::Arc;

use kvrack_backend::{Error, ErrorKind, Key, Result};
use ring::{aead, hkdf, hmac};

/// Tells, in a header, which key has sealed it.
pub(crate) type KeyId = [u8; 4];

/// The keys of a config, in order: the first seals, and any opens. Without any, nothing is sealed.
#[derive(Clone, Default)]
pub struct Keyring(pub(crate) Arc<[MasterKey]>);

pub(crate) struct MasterKey {
    pub(crate) id: KeyId,
    secret: hkdf::Prk,
    names: hmac::Key,
}

/// The first byte under the HMAC, so that no input of one kind can pass for one of another.
#[derive(Clone, Copy)]
pub(crate) enum Hidden {
    Id = 0,
    Chunk = 1,
    Model = 2,
    Tenant = 3,
}

impl Keyring {
    /// From the contents of the key files. One that is listed twice counts once.
    pub fn new(secrets: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Self> {
        let mut keys: Vec<MasterKey> = Vec::new();
        for secret in secrets {
            let key = MasterKey::new(secret.as_ref())?;
            if keys.iter().all(|known| known.id != key.id) {
                keys.push(key);
            }
        }
        Ok(Self(keys.into()))
    }

    /// Whether it has no key.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl MasterKey {
    fn new(secret: &[u8]) -> Result<Self> {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"kvrack 2").extract(secret);
        let names = secret.expand(&[b"names"], hmac::HMAC_SHA256).map_err(failed)?.into();
        let mut key = Self { id: KeyId::default(), secret, names };
        key.id = key.hide(Hidden::Id, &[]).as_chunks().0[0];
        Ok(key)
    }

    /// What stands for `value` where others can read it.
    pub(crate) fn hide(&self, kind: Hidden, value: &[u8]) -> [u8; 32] {
        let mut hmac = hmac::Context::with_key(&self.names);
        hmac.update(&[kind as u8]);
        hmac.update(value);
        let mut hidden = [0; 32];
        hidden.copy_from_slice(hmac.sign().as_ref());
        hidden
    }

    /// The key of one record. No other record has it, unless both its name and its salt are equal.
    pub(crate) fn for_record(&self, name: &Key, salt: &[u8]) -> Result<aead::LessSafeKey> {
        let info = [b"record", &name.as_bytes()[..], salt];
        let key = self.secret.expand(&info, &aead::AES_256_GCM).map_err(failed)?;
        Ok(aead::LessSafeKey::new(key.into()))
    }
}

/// The library gives no cause. With inputs within its limits, only the system's randomness can fail.
pub(crate) fn failed(_: ring::error::Unspecified) -> Error {
    Error::new(ErrorKind::Internal, "encryption failed; the system must allow getrandom")
}
