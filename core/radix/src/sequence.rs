//! The KV of one request: cached pages read in place, and then pages of its own.

use std::ops::Range;

use kvrack_attention::{Address, Page, Shape};
use kvrack_backend::{BufferMut, Error, Result};

use crate::{Geometry, PrefixCache, cache::Prefix};

/// The tokens of one request, and their keys and values in every layer.
///
/// For each step of a model, [`extend`](Self::extend) it, and then [`write`](Self::write) and
/// [`attend`](Self::attend) layer by layer. Those calls need no runtime. A task on the runtime
/// that made it renews its lease until it drops. It keeps working if its pages leave the cache all
/// the same, since it holds their memory.
#[derive(derive_more::Debug)]
#[debug("Sequence({} tokens, {} reused)", self.len(), self.reused())]
pub struct Sequence {
    pub(crate) cache: PrefixCache,
    pub(crate) prefix: Prefix,
    geometry: Geometry,
    tokens: Vec<u32>,
    /// Full-sized, from the page that position `reused` falls in. A row is where it would be in a
    /// published page, so those before that position are unused.
    own: Vec<BufferMut>,
    /// Where each token lies, in the prefix's pages followed by `own`.
    table: Vec<Address>,
    /// By layer, how many leading tokens have their rows.
    written: Vec<usize>,
}

impl PrefixCache {
    /// A sequence that holds the longest prefix of `tokens` that is cached under `salt`. An engine
    /// leaves out its prompt's last token, which it has to compute in any case.
    ///
    /// It fails only for a salt or a prompt that is over a limit. All else shortens the prefix.
    pub async fn sequence(&self, salt: impl AsRef<[u8]>, tokens: &[u32]) -> Result<Sequence> {
        let prefix = self.longest_prefix(salt.as_ref(), tokens).await?;
        let (geometry, reused) = (self.geometry(), prefix.reused);
        Ok(Sequence {
            cache: self.clone(),
            prefix,
            geometry,
            tokens: tokens[..reused].into(),
            own: Vec::new(),
            table: addresses(0..reused, 0, geometry.page_tokens)?,
            written: vec![reused; geometry.layers],
        })
    }
}

impl Sequence {
    /// How many tokens it has.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Its tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many of them came from the cache.
    pub fn reused(&self) -> usize {
        self.prefix.reused
    }

    /// Adds tokens, whose rows each layer then has to [`write`](Self::write).
    pub fn extend(&mut self, tokens: &[u32]) -> Result<()> {
        let (size, end) = (self.geometry.page_tokens, self.len() + tokens.len());
        let first_own = self.prefix.reused / size;
        self.table.extend(addresses(self.len()..end, self.prefix.pages.len() - first_own, size)?);
        self.tokens.extend(tokens);
        let page_bytes = self.geometry.page_bytes(size);
        self.own.resize_with(end.div_ceil(size) - first_own, || BufferMut::zeroed(page_bytes));
        Ok(())
    }

    /// Gives a layer the rows of the next tokens that lack them, as `[token][kv_head][dim]`.
    pub fn write(&mut self, layer: usize, keys: &[f32], values: &[f32]) -> Result<()> {
        let geometry = self.geometry;
        let Geometry { kv_heads, head_dim, dtype, page_tokens: size, .. } = geometry;
        let (start, width) = (self.written(layer)?, kv_heads * head_dim);
        let (count, lacking) = (keys.len() / width, self.len() - start);
        if keys.len() != count * width || values.len() != keys.len() || count > lacking {
            return Err(Error::input(format!(
                "layer {layer} was given {} numbers of keys and {} of values; give {width} of each \
                 for each of up to {lacking} tokens, or extend the sequence first",
                keys.len(),
                values.len()
            )));
        }
        for (first_plane, numbers) in geometry.planes_of(layer).into_iter().zip([keys, values]) {
            for (position, token) in (start..).zip(numbers.chunks(width)) {
                let page = self.own[position / size - self.prefix.reused / size].bytes_mut()?;
                let row = position % size;
                for (plane, head) in (first_plane..).zip(token.chunks(head_dim)) {
                    let bytes = &mut page[geometry.span(size, plane, row..row + 1)];
                    dtype.encode(head, bytes).map_err(refused)?;
                }
            }
        }
        self.written[layer] += count;
        Ok(())
    }

    /// Causal attention of its last tokens over all of them, with the scale `1 / sqrt(head_dim)`.
    /// `queries` and `out` are `[token][head][dim]`. Threads come from rayon's current pool.
    pub fn attend(
        &self,
        layer: usize,
        queries: &[f32],
        heads: usize,
        out: &mut [f32],
    ) -> Result<()> {
        let Geometry { kv_heads, head_dim, dtype, .. } = self.geometry;
        let (pages, table) = self.pages(layer)?;
        let tokens = queries.len().checked_div(heads.saturating_mul(head_dim)).unwrap_or(0);
        let shape = Shape::new(tokens, heads, kv_heads, head_dim, dtype);
        kvrack_attention::attend(&shape, queries, &pages, &[table], out).map_err(refused)
    }

    /// A layer's pages and each token's address in them, to call the kernel with a batch or another
    /// scale. It fails unless the layer has the rows of all tokens.
    pub fn pages(&self, layer: usize) -> Result<(Vec<Page<'_>>, &[Address])> {
        self.check_written(layer, self.len())?;
        let part = |number| {
            let (bytes, rows) = self.page(number)?;
            Ok(self.geometry.layer(bytes, rows, layer))
        };
        let count = self.prefix.pages.len() + self.own.len();
        Ok(((0..count).map(part).collect::<Result<_>>()?, &self.table))
    }

    /// Fills a record with the written tokens at `positions`, which start a page and lie in it.
    pub(crate) fn gather(&self, positions: Range<usize>, into: &mut [u8]) -> Result<()> {
        let (geometry, Range { start, end }) = (self.geometry, positions);
        geometry.write_tokens(into, &self.tokens[start..end]);
        let seam = self.prefix.reused.clamp(start, end);
        for run in [start..seam, seam..end].into_iter().filter(|run| !run.is_empty()) {
            let (from, rows) = self.page(self.table[run.start].page())?;
            let some = run.start - start..run.end - start;
            for plane in 0..geometry.planes() {
                into[geometry.span(end - start, plane, some.clone())]
                    .copy_from_slice(&from[geometry.span(rows, plane, some.clone())]);
            }
        }
        Ok(())
    }

    pub(crate) fn check_written(&self, layer: usize, tokens: usize) -> Result<()> {
        match self.written(layer)? {
            written if written >= tokens => Ok(()),
            written => Err(Error::input(format!(
                "layer {layer} has the rows of {written} tokens, and {tokens} are needed; write \
                 the rest first"
            ))),
        }
    }

    fn written(&self, layer: usize) -> Result<usize> {
        let missing = || format!("there is no layer {layer} among {}", self.geometry.layers);
        self.written.get(layer).copied().ok_or_else(|| Error::input(missing()))
    }

    /// The page with this number in the table, and how many rows it has room for.
    fn page(&self, number: usize) -> Result<(&[u8], usize)> {
        let bytes = match number.checked_sub(self.prefix.pages.len()) {
            None => self.prefix.pages[number].bytes()?,
            Some(own) => self.own[own].bytes()?,
        };
        Ok((bytes, self.geometry.rows(bytes.len()).unwrap_or(0)))
    }
}

/// The addresses of `positions`, whose pages stand `shift` places later in the list.
fn addresses(positions: Range<usize>, shift: usize, size: usize) -> Result<Vec<Address>> {
    positions.map(|at| Address::new(at / size + shift, at % size).map_err(refused)).collect()
}

fn refused(error: kvrack_attention::Error) -> Error {
    Error::input(error.to_string())
}
