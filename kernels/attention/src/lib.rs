//! Causal, grouped-query attention on the CPU, over keys and values that stay in their pages.
//!
//! ```
//! # mod kvrack { pub use kvrack_attention as attention; }
//! use kvrack::attention::{Address, Dtype, Page, Shape, attend};
//!
//! // One page with two rows of one head. Equal keys give the mean of the values.
//! let (mut keys, mut values) = ([0; 8], [0; 8]);
//! Dtype::Bf16.encode(&[1.0, 0.0, 1.0, 0.0], &mut keys)?;
//! Dtype::Bf16.encode(&[2.0, 4.0, 6.0, 8.0], &mut values)?;
//! let pages = [Page::new(&keys, &values)];
//! let table = [Address::new(0, 1)?, Address::new(0, 0)?];
//!
//! let mut out = [0.0; 2];
//! attend(&Shape::new(1, 1, 1, 2, Dtype::Bf16), &[0.5, 0.5], &pages, &[&table], &mut out)?;
//! assert_eq!(out, [4.0, 6.0]);
//! # Ok::<(), kvrack_attention::Error>(())
//! ```

mod call;
mod decode;
mod dtype;
mod error;
mod kernel;
mod page;
mod prefill;
mod shape;
mod simd;
#[cfg(test)]
mod tests;

pub use dtype::Dtype;
pub use error::Error;
pub use page::{Address, Page};
pub use shape::Shape;

/// Attends from `queries` to the rows of `pages`, on the threads of rayon's current pool. The
/// result does not depend on their number.
///
/// `queries` and `out` are `[batch, sequence, head, dim]`. Each batch entry has a table, with the
/// address of each token of its context. Its queries are the table's last `shape.sequence` tokens,
/// and each sees the table up to itself. No other row has any effect on it.
///
/// # Errors
/// If a size, a page's length or an address is wrong. `out` is then untouched.
pub fn attend(
    shape: &Shape,
    queries: &[f32],
    pages: &[Page],
    tables: &[&[Address]],
    out: &mut [f32],
) -> Result<(), Error> {
    attend_using(instruction_set(), shape, queries, pages, tables, out)
}

/// What [`attend`] uses on this CPU: `avx512`, `avx2`, `neon` or `portable`.
pub fn instruction_set() -> &'static str {
    kernel::best().name()
}

/// The vector instructions that this CPU has, the fastest first.
#[doc(hidden)]
pub fn instruction_sets() -> impl Iterator<Item = &'static str> {
    kernel::detected().map(|kernel| kernel.name())
}

/// As [`attend`], with one of the [`instruction_sets`]. Any other name stands for the fastest.
#[doc(hidden)]
pub fn attend_using(
    instruction_set: &str,
    shape: &Shape,
    queries: &[f32],
    pages: &[Page],
    tables: &[&[Address]],
    out: &mut [f32],
) -> Result<(), Error> {
    let call = call::Call::new(shape, queries, pages, tables, out)?;
    let named = kernel::detected().find(|kernel| kernel.name() == instruction_set);
    named.unwrap_or_else(kernel::best).attend(&call, out);
    Ok(())
}
