//! A set of tiers in one word.

use std::{
    iter,
    ops::{BitAnd, BitOr, Sub},
};

/// Tiers by their position in the config, of which there are at most 16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierSet(u16);

#[allow(missing_docs)]
impl TierSet {
    pub const MAX: usize = u16::BITS as usize;
    pub const NONE: Self = Self(0);

    /// All tiers that are faster than `tier`.
    pub fn above(tier: usize) -> Self {
        Self(((1_u32 << tier) - 1) as u16)
    }

    pub fn only(tier: usize) -> Self {
        Self(1 << tier)
    }

    /// Those of its tiers that pass the test.
    pub fn filter(self, mut test: impl FnMut(usize) -> bool) -> Self {
        self.iter().filter(|tier| test(*tier)).collect()
    }

    pub fn meets(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn contains(self, tier: usize) -> bool {
        self.0 >> tier & 1 == 1
    }

    pub fn insert(&mut self, tier: usize) {
        self.0 |= 1 << tier;
    }

    pub fn remove(&mut self, tier: usize) {
        self.0 &= !(1 << tier);
    }

    pub fn fastest(self) -> Option<usize> {
        (!self.is_empty()).then(|| self.0.trailing_zeros() as usize)
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        iter::from_fn(move || self.fastest().inspect(|tier| self.remove(*tier)))
    }
}

impl FromIterator<usize> for TierSet {
    fn from_iter<I: IntoIterator<Item = usize>>(tiers: I) -> Self {
        Self(tiers.into_iter().fold(0, |bits, tier| bits | 1 << tier))
    }
}

impl BitAnd for TierSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for TierSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for TierSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
