//! The name of a record.

use std::fmt;

/// 256 bits from a cryptographic hash, the same in every process. It shows as hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key([u8; 32]);

impl Key {
    /// The key with these bytes.
    pub const fn new(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// The key that shows as `text`: 64 hexadecimal digits, in lower case.
    pub fn from_hex(text: &str) -> Option<Self> {
        let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
        let digit =
            |digit: u8| char::from(digit).to_digit(16).filter(|_| !digit.is_ascii_uppercase());
        let bytes = pairs.iter().map(|[high, low]| Some((digit(*high)? << 4 | digit(*low)?) as u8));
        bytes.collect::<Option<Vec<_>>>()?.try_into().ok().map(Self)
    }

    /// The key's bytes.
    pub const fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}

/// Chooses keys by their first eight bytes, read as a big-endian number.
///
/// In a [shared](crate::Storage::Shared) store those bytes stand for the model and the tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyFilter {
    /// The bits that count. With none, every key matches.
    pub mask: u64,
    /// What they must be.
    pub bits: u64,
}

impl KeyFilter {
    /// Whether it chooses `key`.
    pub fn matches(&self, key: &Key) -> bool {
        let start = key.0.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
        (start ^ self.bits) & self.mask == 0
    }
}
