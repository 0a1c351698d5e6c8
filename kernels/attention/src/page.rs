//! Pages of keys and values, and the address of a token's row in them.

use std::fmt;

use crate::Error;
use crate::error::ensure;

/// One layer's part of a page. The number of rows follows from the length, and pages may differ
/// in it. The bytes need no alignment, but are read faster with 64.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Page<'a> {
    /// `[kv_head][row][dim]`.
    pub keys: &'a [u8],
    /// Laid out as the keys are.
    pub values: &'a [u8],
}

impl<'a> Page<'a> {
    /// A page of these bytes. They are checked when it is attended to.
    pub const fn new(keys: &'a [u8], values: &'a [u8]) -> Self {
        Self { keys, values }
    }
}

impl fmt::Debug for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Page({} + {} bytes)", self.keys.len(), self.values.len())
    }
}

/// Where a token's key and value lie: a page's place in the call's list, and a row of it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(u32);

impl Address {
    /// The most pages that one call can address.
    pub const MAX_PAGES: usize = 1 << 24;
    /// The most rows of a page.
    pub const MAX_ROWS: usize = 1 << 8;

    /// # Errors
    /// If `page` or `row` is beyond what an address holds.
    pub fn new(page: usize, row: usize) -> Result<Self, Error> {
        ensure!(
            page < Self::MAX_PAGES && row < Self::MAX_ROWS,
            "page {page}, row {row} has no address: there are at most {} pages of {} rows",
            Self::MAX_PAGES,
            Self::MAX_ROWS
        );
        Ok(Self((page << 8 | row) as u32))
    }

    /// The page's place in the list.
    #[inline(always)]
    pub const fn page(self) -> usize {
        (self.0 >> 8) as usize
    }

    /// The row within the page.
    #[inline(always)]
    pub const fn row(self) -> usize {
        (self.0 & 0xff) as usize
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "page {}, row {}", self.page(), self.row())
    }
}
