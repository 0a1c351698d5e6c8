//! The paged memory of the engine that a replay stands in for.

use fastrand::Rng;
use kvrack_backend::{Key, Result};
use kvrack_connector::{Layout, PagedMemory};

use super::payload::Payload;

/// Longer prompts pass through in windows, so that the replay's own memory stays bounded.
const WINDOW_BYTES: usize = 64 << 20;
const MAX_WINDOW_CHUNKS: usize = 1024;
const MIN_PAGE_BYTES: usize = 2048;
/// 32 layers of 16 blocks, as a chunk of Llama-3-8B has.
const MAX_PAGES: usize = 512;
const POISON: u8 = 0xa5;

/// Room for a window of chunks, in shuffled blocks of one allocation for each layer.
pub(super) struct Pages {
    layout: Layout,
    page_bytes: usize,
    layers: Vec<Vec<u8>>,
    block_ids: Vec<u32>,
}

/// A chunk has a power of two of equal pages, split about evenly over layers and blocks.
pub(super) fn layout(chunk_bytes: usize) -> Result<Layout> {
    let most = (chunk_bytes / MIN_PAGE_BYTES).clamp(1, MAX_PAGES);
    let bits = most.ilog2().min(chunk_bytes.trailing_zeros());
    let (layers, chunk_blocks) = (1 << bits.div_ceil(2), 1 << (bits / 2));
    let blocks = (WINDOW_BYTES / chunk_bytes).clamp(1, MAX_WINDOW_CHUNKS) * chunk_blocks;
    Layout::pages(layers, blocks, chunk_bytes >> bits, chunk_blocks)
}

impl Pages {
    pub(super) fn new(chunk_bytes: usize) -> Result<Self> {
        let layout = layout(chunk_bytes)?;
        let blocks = layout.blocks();
        let page_bytes = layout.allocation_bytes() / blocks;
        let layers =
            (0..layout.allocations()).map(|_| vec![0; layout.allocation_bytes()]).collect();
        let mut block_ids: Vec<u32> = (0..).take(blocks).collect();
        Rng::with_seed(0).shuffle(&mut block_ids);
        Ok(Self { layout, page_bytes, layers, block_ids })
    }

    /// How many chunks fit.
    pub(super) fn window(&self) -> usize {
        self.layout.blocks() / self.layout.chunk_blocks()
    }

    /// The memory, and the blocks of the window's first `chunks`.
    pub(super) fn lend(&mut self, chunks: usize) -> Result<(PagedMemory<'_>, &[u32])> {
        let memory = PagedMemory::new(&self.layout, self.layers.iter_mut().map(Vec::as_mut_slice))?;
        Ok((memory, &self.block_ids[..chunks * self.layout.chunk_blocks()]))
    }

    /// Overwrites the first `chunks`, so that a load which writes nothing cannot pass.
    pub(super) fn poison(&mut self, chunks: usize) {
        for chunk in 0..chunks {
            self.each_page(chunk, |page| page.fill(POISON));
        }
    }

    /// Writes each key's payload, as a prefill would.
    pub(super) fn fill(&mut self, keys: &[Key]) {
        for (chunk, key) in keys.iter().enumerate() {
            let mut payload = Payload::of(key);
            self.each_page(chunk, |page| payload.fill(page));
        }
    }

    /// How many of the first chunks do not hold their key's payload.
    pub(super) fn count_wrong(&mut self, keys: &[Key]) -> u64 {
        let mut wrong = 0;
        for (chunk, key) in keys.iter().enumerate() {
            let (mut payload, mut is_right) = (Payload::of(key), true);
            self.each_page(chunk, |page| is_right &= payload.matches(page));
            wrong += u64::from(!is_right);
        }
        wrong
    }

    /// Finds the pages without the connector, so that a mistake in its addressing shows.
    fn each_page(&mut self, chunk: usize, mut visit: impl FnMut(&mut [u8])) {
        let each = self.layout.chunk_blocks();
        for layer in &mut self.layers {
            for &block in &self.block_ids[chunk * each..][..each] {
                visit(&mut layer[block as usize * self.page_bytes..][..self.page_bytes]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_is_laid_out_exactly_and_poison_or_a_swap_is_wrong() {
        let keys = [Key::new([1; 32]), Key::new([2; 32])];
        for chunk_bytes in [1, 1000, 4096, 12_345, 6 << 10, 1 << 20] {
            let mut pages = Pages::new(chunk_bytes).unwrap();
            assert_eq!(pages.layout.chunk_bytes(), chunk_bytes);
            pages.fill(&keys);
            assert_eq!(pages.count_wrong(&keys), 0);
            assert_eq!(pages.count_wrong(&[keys[1], keys[0]]), 2);
            pages.poison(1);
            assert_eq!(pages.count_wrong(&keys), 1);
        }
    }
}
