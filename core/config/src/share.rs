//! A part of a tier, written as a size or as a percentage.

use kvrack_backend::{Error, Options, Result, parse_size};

/// A part of a tier's capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    /// So many bytes, whatever the capacity.
    Bytes(u64),
    /// From 0 to 100.
    Percent(f64),
}

impl Share {
    pub(super) fn read(keys: &mut Options, key: &str) -> Result<Option<Self>> {
        let parse = |text: String| match text.trim().strip_suffix('%') {
            Some(number) => (number.trim().parse().ok())
                .filter(|percent| (0.0..=100.0).contains(percent))
                .map(Self::Percent)
                .ok_or_else(|| Error::config("write a percentage from 0% to 100%")),
            None => parse_size(&text).map(Self::Bytes),
        };
        keys.text(key)?.map(parse).transpose().map_err(|error| keys.error(key, error))
    }

    /// Its bytes in a tier of this capacity.
    pub fn of(self, capacity: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (capacity as f64 * percent / 100.0) as u64,
        }
    }
}
