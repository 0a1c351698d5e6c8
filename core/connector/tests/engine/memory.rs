//! Layouts that are found from a view of each layer.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use kvrack_backend::Result;
use kvrack_connector::engine::{Geometry, LayerView, Ranks, SharedMemory};

use crate::rig::{Bytes, Host, drain, full, matched, text};

const AXES: &str = "LBHN";
/// Each of the engine's 8 blocks is two of the kernel's.
const SIZES: [usize; 4] = [3, 16, 2, 2];
const WIDTH: usize = 5;

/// The strides of `AXES` in a dense array of this order.
fn strides(order: &str) -> [usize; 4] {
    let size = |letter| SIZES[AXES.find(letter).unwrap()];
    let inside = |letter| order.chars().skip_while(move |&axis| axis != letter).skip(1);
    ['L', 'B', 'H', 'N'].map(|letter| inside(letter).map(size).product::<usize>() * WIDTH)
}

fn views(bytes: &Bytes, [layer, block, head, token]: [usize; 4]) -> Vec<LayerView> {
    let view = |index| LayerView {
        address: bytes.as_ptr().expose_provenance() + index * layer,
        shape: [SIZES[1], SIZES[2], SIZES[3], WIDTH],
        strides: [block, head, token],
    };
    (0..SIZES[0]).map(view).collect()
}

fn share(bytes: &Bytes, views: &[LayerView], blocks: usize) -> Result<SharedMemory> {
    // SAFETY: the views lie within the bytes, which the clone keeps.
    unsafe { SharedMemory::new(views, None, blocks, 2, bytes.clone()) }
}

fn noise() -> Bytes {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..SIZES.iter().product::<usize>() * WIDTH).map(|_| AtomicU8::new(rng.u8(..))).collect()
}

#[test]
fn part_of_a_chunk_loads_in_every_order_of_the_axes() {
    for order in ["LBNH", "LBHN", "BLNH", "BLHN", "BHLN", "LHBN"] {
        let (host, bytes, strides) = (Host::new(), noise(), strides(order));
        let before: Vec<_> = bytes.iter().map(|byte| byte.load(Relaxed)).collect();
        let mut worker = host.worker(0, vec![share(&bytes, &views(&bytes, strides), 8).unwrap()]);
        let mut scheduler =
            host.scheduler(Geometry::new(&full(&[4]), Ranks::new(1, 1), Some(8)).unwrap());

        scheduler.arrive("a", Some(text(9))).unwrap();
        scheduler.save("a", 9, &[vec![2, 1]]).unwrap();
        worker.begin(scheduler.take_plan());
        worker.computed();
        drain(&mut worker);
        scheduler.arrive("b", Some(text(9))).unwrap();
        assert_eq!(matched(&mut scheduler, "b", 4), 4);
        scheduler.allocated("b", 4, &[vec![2, 6]]).unwrap();
        worker.begin(scheduler.take_plan());
        assert!(drain(&mut worker)[0].report.complete);

        for (at, byte) in bytes.iter().enumerate() {
            let is_loaded = at / strides[1] % SIZES[1] / 2 == 6;
            let source = if is_loaded { at - (6 - 1) * 2 * strides[1] } else { at };
            assert_eq!(byte.load(Relaxed), before[source], "byte {at} in order {order}");
        }
    }
}

#[test]
fn layers_that_differ_and_blocks_that_are_not_whole_are_refused() {
    let bytes = noise();
    let mut views = views(&bytes, strides("LBNH"));
    let refusal = |views: &[_], blocks| share(&bytes, views, blocks).err().unwrap().to_string();
    assert!(refusal(&views, 5).contains("does not hold 5 whole blocks"));
    assert!(refusal(&views, 5).contains("such as 20"));
    assert!(refusal(&[], 8).contains("no layers"));
    let crowded: Vec<_> =
        views.iter().map(|view| LayerView { strides: [19, 5, 10], ..*view }).collect();
    assert!(refusal(&crowded, 16).contains("entries of 20 bytes overlap at a stride of 19"));
    views[1].shape[3] = 4;
    assert!(refusal(&views, 8).contains("must have pages alike"));
}
