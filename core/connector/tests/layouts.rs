//! Each layout that engines use gives the chunk that its order promises, or is refused.
#![cfg(test)]

mod common;

use common::{chain, cpu, open};
use kvrack_backend::{ErrorKind, Result};
use kvrack_connector::{Connector, Layout, PagedMemory};
use kvrack_manager::Wait;

const ORDERS: [&str; 14] = [
    "LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC", // One allocation.
    "L|BNHC", "L|HBNC", "L|BC", "L|BNC", // A layer each; opaque pages; MLA.
    "L|KBNHC", "L|BKNHC", "KL|BNHC",  // Keys and values apart.
    "L|KBPNHC", // Several kernel blocks to a block.
];

const BLOCKS: usize = 7;

fn size(letter: char) -> usize {
    match letter {
        'B' => BLOCKS,
        'C' => 13,
        'L' | 'H' => 3,
        _ => 2,
    }
}

/// A layout, and the place of each byte of a chunk found by counting through the indices.
struct Array {
    layout: Layout,
    letters: Vec<char>,
    listed: usize,
    strides: Vec<usize>,
    offset: usize,
}

impl Array {
    fn new(order: &str, padding: usize) -> Self {
        let letters: Vec<_> = order.chars().filter(|&letter| letter != '|').collect();
        let sizes: Vec<_> = letters.iter().copied().map(size).collect();
        let listed = order.find('|').unwrap_or(0);
        let mut strides = vec![1];
        for size in sizes[listed + 1..].iter().rev() {
            strides.insert(0, strides[0] * size + padding);
        }
        let layout = match padding {
            0 => Layout::packed(order, &sizes, 2),
            _ => Layout::strided(order, &sizes, &strides[..strides.len() - 1], padding, 2),
        };
        Self { layout: layout.unwrap(), letters, listed, strides, offset: padding }
    }

    fn places(&self, block_ids: &[u32]) -> Vec<(usize, usize)> {
        let mut places = vec![(0, self.offset)];
        for (depth, &letter) in self.letters.iter().enumerate() {
            let indices: Vec<_> = match letter {
                'B' => block_ids.iter().map(|&id| id as usize).collect(),
                _ => (0..size(letter)).collect(),
            };
            let step = |(allocation, offset): (usize, usize), index: usize| match depth
                .checked_sub(self.listed)
            {
                None => (allocation * size(letter) + index, offset),
                Some(axis) => (allocation, offset + index * self.strides[axis]),
            };
            places = places
                .iter()
                .flat_map(|&place| indices.iter().map(move |&i| step(place, i)))
                .collect();
        }
        places
    }
}

#[tokio::test]
async fn every_order_stores_and_loads_exactly_its_bytes_padded_or_not() {
    let connector = Connector::new(open(cpu(), None).await, 1).unwrap();
    for (order, padding) in ORDERS.into_iter().flat_map(|order| [(order, 0), (order, 5)]) {
        let array = Array::new(order, padding);
        let (layout, chain) = (&array.layout, chain(&format!("{order} {padding}"), 1));
        let (mut source, mut target) = (common::noise(layout, 1), common::noise(layout, 2));
        let chunk: Vec<_> = array.places(&[6, 2]).iter().map(|&(a, at)| source[a][at]).collect();
        let mut expected = target.clone();
        for ((allocation, offset), &byte) in array.places(&[3, 4]).into_iter().zip(&chunk) {
            expected[allocation][offset] = byte;
        }

        let memory = common::bind(layout, &mut source);
        assert_eq!(connector.store(&chain, 0..1, &memory, &[6, 2], Wait::ForRoom).await, Ok(1));
        let lease = connector.manager().lookup(&chain).await;
        assert!(lease.load(0..1).next().await.unwrap().bytes().unwrap() == chunk, "{order}");
        let mut memory = common::bind(layout, &mut target);
        assert_eq!(connector.load(&lease, 0..1, &mut memory, &[3, 4]).await, Ok(1));
        assert!(target == expected, "{order} with a padding of {padding}");
    }
}

#[test]
fn the_name_changes_with_a_chunks_bytes_and_with_nothing_else() {
    let name = |layout: Result<Layout>| layout.unwrap().name().to_owned();
    let llama = name(Layout::packed("L|BNHC", &[32, 1000, 16, 8, 512], 16));
    assert_eq!(llama, "L32 B16 N16 H8 C512");
    assert_eq!(llama, name(Layout::packed("LBNHC", &[32, 500, 16, 8, 512], 16)));
    let padded = Layout::strided("L|BNHC", &[32, 9, 16, 8, 512], &[70_000, 4096, 512], 64, 16);
    assert_eq!(llama, name(padded));
    assert_ne!(llama, name(Layout::packed("L|BHNC", &[32, 1000, 16, 8, 512], 16)));
    assert_ne!(llama, name(Layout::packed("L|BNHC", &[32, 1000, 16, 8, 512], 8)));
}

#[test]
fn a_layout_that_cannot_be_right_is_refused_with_its_numbers() {
    for (layout, words) in [
        (Layout::packed("L|BXC", &[2, 2, 2, 2], 1), "layout \"L|BXC\": 'X' is no axis"),
        (Layout::packed("é|BC", &[2, 2, 2], 1), "'é' is no axis"),
        (Layout::packed("L|K|BC", &[2, 2, 2, 2], 1), "'|' is no axis"),
        (Layout::packed("L|BLC", &[2, 2, 2, 2], 1), "axis L is named twice"),
        (Layout::packed("B|LC", &[2, 2, 2], 1), "needs a B after any |"),
        (Layout::packed("BCN", &[2, 2, 2], 1), "a C at the end"),
        (Layout::packed("", &[], 1), "needs a B"),
        (Layout::packed("L|BNC", &[2, 2, 2], 1), "3 sizes; give one for each of LBNC"),
        (Layout::strided("L|BNC", &[2; 4], &[4, 2, 1], 0, 1), "3 strides; give one for each of BN"),
        (Layout::strided("BC", &[4, 256], &[128], 0, 1), "256 bytes overlap at a stride of 128"),
        (Layout::packed("LBC", &[2, usize::MAX / 2, 4], 1), "more than the address space"),
        (Layout::packed("KL|BC", &[2, usize::MAX, 1, 1], 1), "too many allocations"),
        (Layout::pages(0, 4, 4096, 1), "no size may be 0"),
        (Layout::pages(1, 4, 4096, 0), "cannot be 0 blocks"),
        (Layout::pages(32, 1000, 65_536, 513), "the limit of 1 GiB allows 512"),
    ] {
        let error = layout.unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn memory_that_is_shorter_than_its_layout_is_refused() {
    let error =
        PagedMemory::new(&Layout::pages(1, 4, 10, 1).unwrap(), [&mut [0; 39][..]]).unwrap_err();
    assert_eq!(error.to_string(), "allocation 0 has 39 bytes, but the layout reaches to 40");
}
