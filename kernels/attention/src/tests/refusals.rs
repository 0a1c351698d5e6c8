//! Wrong arguments are errors, and leave the output alone.

use crate::{Address, Dtype, Page, Shape, attend};

/// The lengths and addresses of a call.
struct Arguments {
    shape: Shape,
    queries: usize,
    out: usize,
    page: [usize; 2],
    table: Vec<(usize, usize)>,
}

/// Makes a valid call, on a page of three rows, after `change`.
fn call(change: impl FnOnce(&mut Arguments)) -> Result<(), String> {
    let (shape, table) = (Shape::new(2, 4, 2, 5, Dtype::F16), vec![(0, 2), (0, 0)]);
    let mut it = Arguments { shape, queries: 40, out: 40, page: [60, 60], table };
    change(&mut it);
    let (bytes, mut out) = (it.page.map(|len| vec![0; len]), vec![7.0; it.out]);
    let table: Vec<_> = it.table.iter().map(|at| Address::new(at.0, at.1).unwrap()).collect();
    let pages = [Page { keys: &bytes[0], values: &bytes[1] }];
    let result = attend(&it.shape, &vec![0.0; it.queries], &pages, &[&table], &mut out);
    assert_eq!(out, vec![if result.is_ok() { 0.0 } else { 7.0 }; it.out]);
    result.map_err(|error| error.to_string())
}

#[track_caller]
fn refused(words: &str, change: impl FnOnce(&mut Arguments)) {
    let error = call(change).unwrap_err();
    assert!(error.contains(words), "{error}");
}

#[test]
fn wrong_shapes_are_refused() {
    call(|_| ()).unwrap();
    refused("no size may be 0", |it| it.shape.sequence = 0);
    refused("no size may be 0", |it| it.shape.heads = 0);
    refused("no size may be 0", |it| it.shape.kv_heads = 0);
    refused("no size may be 0", |it| it.shape.head_dim = 0);
    refused("4 heads are no multiple of 3", |it| it.shape.kv_heads = 3);
    refused("must be finite", |it| it.shape.scale = f32::NAN);
    refused("queries must be [batch, sequence, head, dim] = [1, 2, 4, 5]", |it| it.queries = 39);
    refused("output must be", |it| it.out = 80);
}

#[test]
fn sizes_whose_product_wraps_to_the_right_length_are_refused() {
    refused("queries must be", |it| it.shape.head_dim += 1 << (usize::BITS - 1));
    refused("queries must be", |it| it.shape.sequence += 1 << (usize::BITS - 1));
}

#[test]
fn wrong_pages_and_addresses_are_refused() {
    refused("page 0 has 60 bytes of keys and 40 of values", |it| it.page[1] = 40);
    refused("rows of 20 bytes", |it| it.page = [61, 61]);
    refused("at most 256 rows", |it| it.page = [257 * 20; 2]);
    refused("table 0 has 1 addresses", |it| it.table.truncate(1));
    refused("token 1 of table 0 is at page 0, row 3, but that page has 3", |it| it.table[1].1 = 3);
    refused("there are 1 pages", |it| it.table[0].0 = 1);
}

#[test]
fn an_empty_batch_is_nothing_to_do_unless_its_shape_overflows() {
    let run = |dim| attend(&Shape::new(1, 2, 2, dim, Dtype::F32), &[], &[], &[], &mut []);
    assert!(run(8).is_ok() && run(usize::MAX / 4).is_err());
}

#[test]
fn an_address_is_four_bytes_and_never_wraps() {
    let last = Address::new(Address::MAX_PAGES - 1, 255).unwrap();
    assert_eq!((size_of::<Address>(), last.page(), last.row()), (4, Address::MAX_PAGES - 1, 255));
    assert!(Address::new(Address::MAX_PAGES, 0).is_err() && Address::new(0, 256).is_err());
}

#[test]
fn encoding_into_the_wrong_length_is_refused() {
    let error = Dtype::Bf16.encode(&[1.0; 3], &mut [0; 12]).unwrap_err();
    assert_eq!(error.to_string(), "attention: 3 numbers take 6 bytes as bf16, not 12");
}
