//! An engine's pages, described the way that the engine describes a tensor.

use std::{borrow::Cow, ops::Range};

use kvrack_backend::{Error, MAX_PAYLOAD, Result};
use kvrack_kernels::{Axis, Refusal, Strides};

const LETTERS: &str = "LKBPHNC";

/// Where an engine keeps its pages, and so what the bytes of a chunk are.
///
/// An **order** names the axes, outermost first, each at most once:
///
/// | Letter | Axis |
/// |---|---|
/// | `L` | Layers |
/// | `K` | Keys and values, where an engine keeps them apart |
/// | `B` | Blocks, which block ids index. It is required |
/// | `P` | The kernel's own blocks, where several make one block |
/// | `H` | Heads |
/// | `N` | The tokens of a block |
/// | `C` | Content, **in bytes**: all that the other axes leave. It is required, and last |
///
/// Axes before a `|` count separate allocations. So `LBNHC` is one allocation, `L|BNHC` is one for
/// each layer, and `KL|BNHC` is a list of keys followed by a list of values.
///
/// A chunk is the same array without padding, and with only the chunk's blocks along `B`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    name: String,
    strides: Strides,
    chunk_blocks: usize,
    /// How many runs of `B` a chunk has: the product of the sizes before it.
    rows: usize,
}

impl Layout {
    /// One allocation for each layer, of opaque pages with no padding: `L|BC`.
    pub fn pages(
        layers: usize,
        blocks: usize,
        page_bytes: usize,
        chunk_blocks: usize,
    ) -> Result<Self> {
        Self::packed("L|BC", &[layers, blocks, page_bytes], chunk_blocks)
    }

    /// An array with no padding. `sizes` has a number for each letter of `order`, and a chunk is
    /// `chunk_blocks` blocks.
    pub fn packed(order: &str, sizes: &[usize], chunk_blocks: usize) -> Result<Self> {
        Self::described(order, sizes, 0, chunk_blocks, |within| {
            // An overflow here is refused with the sizes, as any other is.
            let inside = |axis| within[axis..].iter().copied().fold(1, usize::saturating_mul);
            (1..within.len()).map(inside).collect()
        })
    }

    /// An array that starts `offset` bytes into each allocation. `strides` has a number of bytes
    /// for each letter between the `|` and the `C`.
    ///
    /// ```
    /// // Recurrent state: for each of 24 layers, 64 pages of 135,680 bytes, padded to 196,608.
    /// # use kvrack_connector::Layout;
    /// let layout = Layout::strided("L|BC", &[24, 64, 135_680], &[196_608], 0, 1)?;
    /// assert_eq!(layout.chunk_bytes(), 24 * 135_680);
    /// # Ok::<(), kvrack_backend::Error>(())
    /// ```
    pub fn strided(
        order: &str,
        sizes: &[usize],
        strides: &[usize],
        offset: usize,
        chunk_blocks: usize,
    ) -> Result<Self> {
        Self::described(order, sizes, offset, chunk_blocks, |_| strides.to_vec())
    }

    /// The text for the namespace's `layout`, such as `L32 B16 N16 H8 C512`: the shape of a chunk.
    ///
    /// What leaves a chunk's bytes the same is not in it: padding, the number of blocks, and the
    /// split into allocations. What an engine does within `C` is unknown here, so the namespace
    /// also needs the dtype and the attention backend.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many allocations the engine has.
    pub fn allocations(&self) -> usize {
        self.strides.allocations()
    }

    /// The least length of each allocation.
    pub fn allocation_bytes(&self) -> usize {
        self.strides.extent()
    }

    /// How many blocks the engine has.
    pub fn blocks(&self) -> usize {
        self.strides.blocks()
    }

    /// How many blocks make a chunk.
    pub fn chunk_blocks(&self) -> usize {
        self.chunk_blocks
    }

    /// The length of a chunk.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_blocks * self.strides.block_bytes()
    }

    pub(crate) fn strides(&self) -> &Strides {
        &self.strides
    }

    /// Some of a chunk's blocks, laid out as a chunk of just those would be.
    pub(crate) fn cut<'a>(&self, chunk: &'a [u8], blocks: Range<usize>) -> Cow<'a, [u8]> {
        if blocks.len() == self.chunk_blocks {
            return chunk.into();
        }
        let run = self.strides.block_bytes() / self.rows;
        let rows = chunk.chunks_exact(run * self.chunk_blocks);
        rows.map(|row| &row[blocks.start * run..blocks.end * run])
            .collect::<Vec<_>>()
            .concat()
            .into()
    }

    /// Refuses any other number of ids than the range has blocks. A whole block table beside a
    /// part of the chain would otherwise put the wrong pages under valid keys.
    pub(crate) fn check_count(&self, range: &Range<usize>, block_ids: &[u32]) -> Result<()> {
        let (each, given) = (self.chunk_blocks, block_ids.len());
        match range.end.checked_sub(range.start) {
            Some(chunks) if chunks.checked_mul(each) == Some(given) => Ok(()),
            _ => Err(Error::input(format!(
                "{given} block ids for chunks {range:?}; give {each} for each chunk of the range, \
                 from its first"
            ))),
        }
    }

    /// Refuses a chunk that was stored under another layout.
    pub(crate) fn check_chunk_len(&self, index: usize, len: usize) -> Result<()> {
        let (name, wanted) = (self.name(), self.chunk_bytes());
        if len == wanted {
            return Ok(());
        }
        Err(Error::input(format!(
            "chunk {index} has {len} bytes, but layout {name:?} has {wanted}; put the layout's \
             name in the namespace"
        )))
    }

    /// `strides` is given the sizes within an allocation.
    fn described(
        order: &str,
        sizes: &[usize],
        offset: usize,
        chunk_blocks: usize,
        strides: impl FnOnce(&[usize]) -> Vec<usize>,
    ) -> Result<Self> {
        let describe = || {
            let order = Order::parse(order, sizes.len())?;
            let (listed, within) = sizes.split_at(order.listed);
            let (lens, width) = (&within[..within.len() - 1], within[within.len() - 1]);
            let strides = strides(within);
            if strides.len() != lens.len() {
                let (given, letters) =
                    (strides.len(), &order.letters[order.listed..][..lens.len()]);
                return Err(Error::input(format!(
                    "{given} strides; give one for each of {letters}"
                )));
            }
            let axes: Vec<_> =
                lens.iter().zip(strides).map(|(&len, stride)| Axis { len, stride }).collect();
            let (outer, rest) = axes.split_at(order.block - order.listed);
            let allocations = listed.iter().copied().try_fold(1, usize::checked_mul);
            let allocations = allocations
                .ok_or_else(|| Error::input(format!("{listed:?} are too many allocations")))?;
            let strides = Strides::new(allocations, offset, outer, rest[0], &rest[1..], width)
                .map_err(refused)?;
            check_chunk(&strides, chunk_blocks)?;
            let rows = sizes[..order.block].iter().product();
            Ok(Self { name: order.name(sizes, chunk_blocks), strides, chunk_blocks, rows })
        };
        describe().map_err(|error| error.context(format_args!("layout {order:?}")))
    }
}

fn check_chunk(strides: &Strides, chunk_blocks: usize) -> Result<()> {
    let each = strides.block_bytes();
    match MAX_PAYLOAD / each {
        most if (1..=most).contains(&chunk_blocks) => Ok(()),
        most => Err(Error::input(format!(
            "a chunk cannot be {chunk_blocks} blocks of {each} bytes: it has at least one, and the \
             limit of 1 GiB allows {most}"
        ))),
    }
}

/// A valid order: `listed <= block`, and `C` comes after both.
struct Order {
    /// Without the `|`.
    letters: String,
    /// How many of them count allocations.
    listed: usize,
    /// Where `B` is.
    block: usize,
}

impl Order {
    fn parse(text: &str, sizes: usize) -> Result<Self> {
        let (listed, within) = text.split_once('|').unwrap_or(("", text));
        let letters = [listed, within].concat();
        if let Some(unknown) = letters.chars().find(|&letter| !LETTERS.contains(letter)) {
            return Err(Error::input(format!("{unknown:?} is no axis; the axes are {LETTERS}")));
        }
        if let Some(repeated) = LETTERS.chars().find(|&letter| letters.matches(letter).count() > 1)
        {
            return Err(Error::input(format!("axis {repeated} is named twice")));
        }
        let Some(block) = within.find('B').filter(|_| within.ends_with('C')) else {
            return Err(Error::input("it needs a B after any |, and a C at the end, as in L|BNHC"));
        };
        if sizes != letters.len() {
            return Err(Error::input(format!("{sizes} sizes; give one for each of {letters}")));
        }
        Ok(Self { letters, listed: listed.len(), block: listed.len() + block })
    }

    /// Part of every key, so any change to it turns all stored chunks into misses.
    fn name(&self, sizes: &[usize], chunk_blocks: usize) -> String {
        let axis = |(letter, &size)| {
            format!("{letter}{}", if letter == 'B' { chunk_blocks } else { size })
        };
        self.letters.chars().zip(sizes).map(axis).collect::<Vec<_>>().join(" ")
    }
}

pub(crate) fn refused(refusal: Refusal) -> Error {
    Error::input(refusal.to_string())
}

/// The blocks of a load, dealt out to its chunks in order.
pub(crate) struct Parts<'a> {
    layout: &'a Layout,
    /// Where they start in the prompt's block table.
    first: usize,
    block_ids: &'a [u32],
    taken: usize,
}

impl<'a> Parts<'a> {
    pub(crate) fn new(layout: &'a Layout, first: usize, block_ids: &'a [u32]) -> Self {
        Self { layout, first, block_ids, taken: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.taken == self.block_ids.len()
    }

    pub(crate) fn taken(&self) -> usize {
        self.taken
    }

    /// For the next chunk, which has `len` bytes: how many of its blocks are passed over, and where
    /// those after them go.
    pub(crate) fn take(&mut self, len: usize) -> Result<(usize, &'a [u32])> {
        let (each, at) = (self.layout.chunk_blocks(), self.first + self.taken);
        self.layout.check_chunk_len(at / each, len)?;
        let (skipped, rest) = (at % each, &self.block_ids[self.taken..]);
        let blocks = &rest[..rest.len().min(each - skipped)];
        self.taken += blocks.len();
        Ok((skipped, blocks))
    }
}
