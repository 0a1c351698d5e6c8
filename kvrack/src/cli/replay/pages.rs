//! Where the engine of a replay keeps each chunk in its paged memory, and what belongs there.

use std::ops::Range;

use fastrand::Rng;
use kvrack_backend::{Key, Result};
use kvrack_connector::{Layout, engine::BlockingWorker};

use super::payload::Payload;

/// Longer prompts pass through in windows, so that the replay's own memory stays bounded.
const WINDOW_BYTES: usize = 64 << 20;
const MAX_WINDOW_CHUNKS: usize = 1024;
const MIN_PAGE_BYTES: usize = 2048;
/// 32 layers of 16 blocks, as a chunk of Llama-3-8B has.
const MAX_PAGES: usize = 512;
const POISON: u8 = 0xa5;

/// Room for a window of chunks, in shuffled blocks. Chunks that are a window apart share blocks.
pub(super) struct Pages {
    /// That of each rank.
    pub(super) layout: Layout,
    /// How many chunks fit.
    pub(super) window: usize,
    page_bytes: usize,
    block_ids: Vec<u32>,
}

impl Pages {
    /// A rank's share has a power of two of equal pages, split about evenly over layers and blocks.
    pub(super) fn new(chunk_bytes: usize, ranks: usize) -> Result<Self> {
        let share = chunk_bytes / ranks;
        let bits = (share / MIN_PAGE_BYTES).clamp(1, MAX_PAGES).ilog2().min(share.trailing_zeros());
        let (layers, chunk_blocks) = (1 << bits.div_ceil(2), 1 << (bits / 2));
        let window = (WINDOW_BYTES / chunk_bytes).clamp(1, MAX_WINDOW_CHUNKS);
        // Block 0 is the null block.
        let mut block_ids: Vec<u32> = (1..).take(window * chunk_blocks).collect();
        Rng::with_seed(0).shuffle(&mut block_ids);
        let page_bytes = share >> bits;
        let layout =
            Layout::packed("LBC", &[layers, block_ids.len() + 1, page_bytes], chunk_blocks)?;
        Ok(Self { layout, window, page_bytes, block_ids })
    }

    /// The block table of a prompt with so many chunks.
    pub(super) fn table(&self, chunks: usize) -> Vec<u32> {
        self.block_ids.iter().copied().cycle().take(chunks * self.layout.chunk_blocks()).collect()
    }

    /// Overwrites `chunks`, so that a load which writes nothing cannot pass.
    pub(super) fn poison(&self, ranks: &mut [BlockingWorker], chunks: Range<usize>) {
        for chunk in chunks {
            self.each_page(ranks, chunk, |page| page.fill(POISON));
        }
    }

    /// Writes the payloads of `chunks`, as a forward pass would. `names` are the whole prompt's.
    pub(super) fn fill(&self, ranks: &mut [BlockingWorker], chunks: Range<usize>, names: &[Key]) {
        for chunk in chunks {
            let mut payload = Payload::of(&names[chunk]);
            self.each_page(ranks, chunk, |page| payload.fill(page));
        }
    }

    /// How many of `chunks` do not hold their payload.
    pub(super) fn count_wrong(
        &self,
        ranks: &mut [BlockingWorker],
        chunks: Range<usize>,
        names: &[Key],
    ) -> u64 {
        let is_wrong = |chunk: &usize| {
            let (mut payload, mut is_right) = (Payload::of(&names[*chunk]), true);
            self.each_page(ranks, *chunk, |page| is_right &= payload.matches(page));
            !is_right
        };
        chunks.filter(is_wrong).count() as u64
    }

    /// Finds the pages without the connector, so that a mistake in its addressing shows.
    fn each_page(
        &self,
        ranks: &mut [BlockingWorker],
        chunk: usize,
        mut visit: impl FnMut(&mut [u8]),
    ) {
        let (each, layer_bytes) =
            (self.layout.chunk_blocks(), self.layout.blocks() * self.page_bytes);
        for layer in ranks.iter_mut().flat_map(|rank| rank.memory().chunks_mut(layer_bytes)) {
            for &block in &self.block_ids[chunk % self.window * each..][..each] {
                visit(&mut layer[block as usize * self.page_bytes..][..self.page_bytes]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use kvrack_connector::Connector;
    use kvrack_manager::Config;
    use tokio::runtime::Handle;

    use super::*;

    #[tokio::test]
    async fn every_size_is_laid_out_exactly_and_poison_or_a_swap_is_wrong() {
        let config = serde_json::json!({"tiers": [{"type": "cpu", "capacity": "1MiB"}]});
        let manager = crate::builder(Config::from_value(config).unwrap()).open().await.unwrap();
        let connector = Connector::new(manager, 1).unwrap();
        let names = [Key::new([1; 32]), Key::new([2; 32])];
        for share in [1, 1000, 4096, 12_345, 6 << 10, 1 << 20] {
            let pages = Pages::new(2 * share, 2).unwrap();
            assert_eq!(pages.layout.chunk_bytes(), share);
            let mut ranks = [0, 1].map(|rank| {
                let layout = pages.layout.clone();
                BlockingWorker::new(connector.clone(), Handle::current(), rank, layout).unwrap()
            });
            pages.fill(&mut ranks, 0..2, &names);
            assert_eq!(pages.count_wrong(&mut ranks, 0..2, &names), 0);
            assert_eq!(pages.count_wrong(&mut ranks, 0..2, &[names[1], names[0]]), 2);
            pages.poison(&mut ranks[1..], 0..1);
            assert_eq!(pages.count_wrong(&mut ranks, 0..2, &names), 1);
        }
    }
}
