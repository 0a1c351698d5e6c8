//! Paged attention on the CPU.

mod dtype;
mod error;
mod page;
mod shape;

pub use dtype::Dtype;
pub use error::Error;
pub use page::{Address, Page};
pub use shape::Shape;

/// Causal attention of each table's last `shape.sequence` tokens over that table.
///
/// # Errors
/// If a size or an address is wrong.
pub fn attend(
    shape: &Shape,
    queries: &[f32],
    pages: &[Page],
    tables: &[&[Address]],
    out: &mut [f32],
) -> Result<(), Error> {
    shape.check(tables.len(), queries.len(), out.len())?;
    let rows = shape.rows(pages, tables)?;
    let Shape { sequence, heads, kv_heads, head_dim, dtype, scale } = *shape;
    for (at, (query, out)) in queries.chunks(head_dim).zip(out.chunks_mut(head_dim)).enumerate() {
        let table = tables[at / heads / sequence];
        let table = &table[..=table.len() - sequence + at / heads % sequence];
        let head = at % heads / (heads / kv_heads);
        let (mut max, mut sum) = (f32::MIN, 0.0);
        out.fill(0.0);
        for address in table {
            let page = pages[address.page()];
            let start = (head * rows[address.page()] + address.row()) * head_dim;
            let read = |bytes: &[u8], d: usize| dtype.decode(&bytes[(start + d) * dtype.size()..]);
            let score = (0..head_dim).map(|d| query[d] * read(page.keys, d)).sum::<f32>() * scale;
            let (fade, weight) = ((max - max.max(score)).exp(), (score - max.max(score)).exp());
            (max, sum) = (max.max(score), sum * fade + weight);
            for (d, out) in out.iter_mut().enumerate() {
                *out = *out * fade + weight * read(page.values, d);
            }
        }
        out.iter_mut().for_each(|out| *out /= sum);
    }
    Ok(())
}
