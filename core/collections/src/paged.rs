//! Arrays that grow a page at a time, so that no step copies or clears more than one page.

use std::{
    array, mem,
    ops::{Index, IndexMut},
};

const PAGE: usize = 256;

/// Aligned, so that an item of 64 bytes lies in one line of the CPU's cache.
#[repr(align(64))]
struct Page<T>([T; PAGE]);

/// An array without an end, in which every item starts as the default.
#[derive(Default)]
pub struct SparseArray<T> {
    /// A page is made when one of its items is first written.
    pages: Vec<Option<Box<Page<T>>>>,
    default: T,
}

impl<T> SparseArray<T> {
    /// Gives back the last whole page before `end`, whose items become the default again.
    pub fn free_page_before(&mut self, end: u32) {
        let page = (end as usize / PAGE).checked_sub(1).and_then(|page| self.pages.get_mut(page));
        page.map(Option::take);
    }

    #[inline]
    fn get(&self, at: u32) -> Option<&T> {
        Some(&self.pages.get(at as usize / PAGE)?.as_ref()?.0[at as usize % PAGE])
    }

    #[inline]
    fn get_mut(&mut self, at: u32) -> Option<&mut T> {
        Some(&mut self.pages.get_mut(at as usize / PAGE)?.as_mut()?.0[at as usize % PAGE])
    }
}

impl<T> Index<u32> for SparseArray<T> {
    type Output = T;

    #[inline]
    fn index(&self, at: u32) -> &T {
        self.get(at).unwrap_or(&self.default)
    }
}

impl<T: Default> IndexMut<u32> for SparseArray<T> {
    #[inline(always)]
    fn index_mut(&mut self, at: u32) -> &mut T {
        let number = at as usize / PAGE;
        if self.pages.len() <= number {
            lengthen(&mut self.pages, number + 1);
        }
        &mut self.pages[number].get_or_insert_with(new_page).0[at as usize % PAGE]
    }
}

#[cold]
fn lengthen<T>(pages: &mut Vec<Option<T>>, len: usize) {
    pages.resize_with(len, || None);
}

#[cold]
#[inline(never)]
fn new_page<T: Default>() -> Box<Page<T>> {
    Box::new(Page(array::from_fn(|_| T::default())))
}

/// A list like `Vec`, whose items never move when it grows.
#[derive(Default)]
pub struct PagedVec<T> {
    items: SparseArray<T>,
    len: u32,
}

impl<T: Default> PagedVec<T> {
    /// The number of items.
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds an item at the end, and gives its position.
    pub fn push(&mut self, item: T) -> u32 {
        self.items[self.len] = item;
        self.len += 1;
        self.len - 1
    }

    /// Takes the last item out.
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        Some(mem::take(&mut self.items[self.len]))
    }

    /// The item at a position, unless that is past the end.
    #[inline]
    pub fn get(&self, at: u32) -> Option<&T> {
        self.items.get(at).filter(|_| at < self.len)
    }

    /// As [`get`](Self::get), to change it.
    #[inline]
    pub fn get_mut(&mut self, at: u32) -> Option<&mut T> {
        self.items.get_mut(at).filter(|_| at < self.len)
    }

    /// The items in order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).map(|at| &self.items[at])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparse_array_takes_memory_only_for_the_pages_that_were_written() {
        let mut array = SparseArray::default();
        array[5_000_000] = 7_u8;
        assert_eq!([0, 4_999_999, 5_000_000, u32::MAX].map(|at| array[at]), [0, 0, 7, 0]);
        assert_eq!(array.pages.iter().flatten().count(), 1);
    }

    #[test]
    fn a_paged_vec_agrees_with_a_vec() {
        let (mut paged, mut plain) = (PagedVec::default(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for item in 0..10_000 {
            if random.u8(..4) == 0 {
                assert_eq!(paged.pop(), plain.pop());
            } else {
                assert_eq!(paged.push(item) as usize, plain.len());
                plain.push(item);
            }
        }
        assert!(paged.iter().eq(&plain) && paged.get(paged.len()).is_none());
    }
}
