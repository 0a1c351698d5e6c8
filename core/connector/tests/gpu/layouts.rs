//! A device gives the bytes that the host gives, and touches no others.

use std::ops::Range;

use kvrack_backend::ErrorKind;
use kvrack_connector::{Connector, Layout, PagedMemory};
use kvrack_manager::Wait;
use kvrack_stand_in_cuda::{Driver, driver};

use crate::{
    common::{bind, chain, noise},
    rig::{Engine, Pages, WAYS, in_memory, left_out},
};

const ORDERS: [&str; 14] = [
    "LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC", "L|BNHC", "L|HBNC", "L|BC", "L|BNC",
    "L|KBNHC", "L|BKNHC", "KL|BNHC", "L|KBPNHC",
];

/// Seven blocks, three to a chunk. The padding comes before the array and after each entry.
fn layout(order: &str, content: usize, padding: usize) -> Layout {
    let size = |letter| match letter {
        'B' => 7,
        'C' => content,
        'L' | 'H' => 3,
        _ => 2,
    };
    let sizes: Vec<_> = order.chars().filter(|&letter| letter != '|').map(size).collect();
    let mut strides = vec![1];
    for size in sizes[order.find('|').unwrap_or(0) + 1..].iter().rev() {
        strides.insert(0, strides[0] * size + padding);
    }
    strides.pop();
    Layout::strided(order, &sizes, &strides, padding, 3).unwrap()
}

async fn assert_as_on_the_host(driver: &Driver, connector: &Connector, layout: &Layout, id: &str) {
    let (on_host, on_device) = (chain(&format!("host {id}"), 2), chain(id, 2));
    let (mut source, from) = (noise(layout, 1), [4, 5, 6, 2, 2, 0]);
    let (host, pages) = (bind(layout, &mut source), Pages::new(driver, 0, layout, 1));
    let mut leases = Vec::new();
    for (chain, memory) in [(&on_host, &host), (&on_device, &pages.bind())] {
        assert_eq!(connector.store(chain, 0..2, memory, &from, Wait::ForRoom).await, Ok(2));
        leases.push(connector.manager().lookup(chain).await);
    }
    let (mut expected, mut stored) = (leases[0].load(0..2), leases[1].load(0..2));
    while let Some(chunk) = expected.next().await {
        assert!(stored.next().await.unwrap().bytes() == chunk.bytes(), "{id}");
    }
    assert!(pages.read() == noise(layout, 1), "{id}");

    // Whole chunks, a middle, and two parts in which one row's last block is next to the following
    // row's first.
    for (first, to) in [(0, &[0, 1, 2, 6, 3, 5][..]), (4, &[3]), (1, &[0, 6, 4, 5])] {
        let (mut expected, target) = (noise(layout, 2), Pages::new(driver, 0, layout, 2));
        for mut memory in [bind(layout, &mut expected), target.bind()] {
            let load = connector.load_blocks(&leases[0], first, &mut memory, to);
            assert_eq!(load.await, Ok(to.len()));
        }
        assert!(target.read() == expected, "{id}, from block {first}");
    }
}

#[tokio::test]
async fn every_layout_gives_the_hosts_bytes_by_the_copy_engine_and_by_the_kernel() {
    let driver = driver();
    for way in WAYS {
        let connector = Engine::pinned(&driver, way).await.connector;
        let launches = || driver.stand_in().map(|controls| controls.calls("cuLaunchKernel"));
        let small =
            ORDERS.map(|order| [(order, 13, 0), (order, 13, 5), (order, 16, 0), (order, 48, 16)]);
        // Each width of access, with pieces that take a thread several rounds.
        let wide = [4097, 4098, 4100, 4104, 4096, 70_000].map(|content| ("L|BC", content, 0));
        for (order, content, padding) in small.into_iter().flatten().chain(wide) {
            let id = format!("{order} of {content} bytes, padded by {padding}, threshold {way}");
            let before = launches();
            assert_as_on_the_host(&driver, &connector, &layout(order, content, padding), &id).await;
            // Two chunks are stored, and the loads touch five.
            let launched = launches().zip(before).map(|(after, before)| after - before);
            assert!(launched.is_none_or(|count| count == if way == 0 { 0 } else { 7 }), "{id}");
        }
    }
}

#[tokio::test]
async fn many_small_chunks_and_one_over_the_bounce_buffer_arrive_whole() {
    let driver = driver();
    for (way, chunks, len) in [(0, 700, 4096), (usize::MAX, 700, 4096), (usize::MAX, 1, 17 << 20)] {
        let mut engine = Engine::new(&driver, in_memory().await, chunks, len);
        engine.connector = engine.connector.with_kernel_threshold(way);
        engine.pin().await;
        engine.round_trip().await;
    }
}

#[tokio::test]
async fn more_pieces_than_the_kernels_table_or_one_batch_holds_are_still_copied() {
    let driver = driver();
    let connector = Engine::pinned(&driver, usize::MAX).await.connector;
    let layout = Layout::strided("BNC", &[7, 33_000, 1], &[66_000, 2], 0, 3).unwrap();
    assert_as_on_the_host(&driver, &connector, &layout, "many pieces").await;
}

#[tokio::test]
async fn what_one_device_stores_another_loads() {
    let driver = driver();
    if driver.devices() < 2 {
        return left_out("it needs two devices");
    }
    for way in WAYS {
        let mut engine = Engine::pinned(&driver, way).await;
        engine.target = Pages::new(&driver, 1, engine.source.bind().layout(), 2);
        engine.round_trip().await;
    }
    let layout = Layout::pages(1, 4, 16, 1).unwrap();
    // SAFETY: nothing is copied.
    let wrong = unsafe { PagedMemory::on_device(&layout, 0, [driver.upload(1, &[0; 64]).range()]) };
    assert!(wrong.unwrap_err().to_string().contains("is on device 1; give memory of device 0"));
}

#[tokio::test]
async fn memory_blocks_and_chunks_that_cannot_be_right_are_refused() {
    let driver = driver();
    let (layout, host) = (Layout::pages(1, 4, 16, 1).unwrap(), [0_u8; 64]);
    let (memory, address) = (driver.upload(0, &host), host.as_ptr().addr() as u64);
    let Range { start, end } = memory.range();
    for (device, range, words) in [
        (0, start..end - 1, "allocation 0 has 63 bytes"),
        (0, end..start, "allocation 0 has 0 bytes"),
        (0, address..address + 64, "is no device memory"),
        (u32::MAX, start..end, "there is no device 4294967295"),
    ] {
        // SAFETY: nothing is copied.
        let error = unsafe { PagedMemory::on_device(&layout, device, [range]) }.unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }

    let mut engine = Engine::new(&driver, in_memory().await, 2, 4096);
    assert_eq!(engine.store().await, Ok(2));
    let longer = Engine::new(&driver, engine.manager().clone(), 2, 8192);
    assert!(longer.load().await.unwrap_err().to_string().contains("chunk 0 has 4096 bytes"));
    engine.to[3] = 8;
    assert!(engine.load().await.unwrap_err().to_string().contains("block id 8"));
    assert!(engine.holds(0..0) && longer.holds(0..0));
}

mod stand_in {
    use super::*;
    use crate::rig::poll_until;

    #[tokio::test]
    async fn adjacent_pages_are_one_copy_and_only_short_runs_take_the_kernel() {
        let driver = driver();
        let controls = controls!(driver);
        let counts = || ["batched copies", "cuLaunchKernel"].map(|name| controls.calls(name));
        // A chunk is two pages in each of two layers. Those of the source lie apart. With the kernel,
        // the chunk is one copy.
        for (page, to, store, load) in [
            (2 << 10, [1, 3], [1, 1], [1, 1]),
            (16 << 10, [1, 3], [4, 0], [1, 1]),
            (24 << 10, [1, 2], [4, 0], [2, 0]),
            (48 << 10, [1, 3], [4, 0], [4, 0]),
        ] {
            let mut engine = Engine::new(&driver, in_memory().await, 1, 4 * page);
            engine.pin().await;
            engine.to = to.into();
            let since = |before: [u64; 2]| [0, 1].map(|it| counts()[it] - before[it]);
            let before = counts();
            assert_eq!((engine.store().await, since(before)), (Ok(1), store), "{page}");
            let before = counts();
            assert_eq!((engine.load().await, since(before)), (Ok(1), load), "{page}");
            assert!(engine.holds(0..1));
        }
    }

    #[tokio::test]
    async fn chunks_that_come_while_the_streams_are_busy_are_one_copy() {
        let driver = driver();
        let controls = controls!(driver);
        for (way, function) in [(0, "cuMemcpyBatchAsync"), (usize::MAX, "cuLaunchKernel")] {
            let engine = Engine::pinned(&driver, way).await;
            let (before, waits) = (controls.calls(function), controls.calls("cuEventSynchronize"));
            let (mut store, pause) = (Box::pin(engine.store()), controls.pause());
            poll_until(store.as_mut(), || controls.calls("cuEventSynchronize") == waits + 2).await;
            drop(pause);
            assert_eq!((store.await, controls.calls(function) - before), (Ok(8), 3));
            assert!(engine.load().await == Ok(8) && engine.holds(0..8));
        }
    }

    #[tokio::test]
    async fn a_kernel_takes_4_multiprocessors_unless_a_number_is_given() {
        let driver = driver();
        let controls = controls!(driver);
        for (given, of_store, of_load) in [(None, 4, 4), (Some(5), 5, 5)] {
            let mut engine = Engine::new(&driver, in_memory().await, 1, 4096);
            engine.connector =
                given.into_iter().fold(engine.connector, Connector::with_multiprocessors);
            engine.pin().await;
            let (before, blocks) =
                (controls.calls("launched blocks"), || controls.calls("launched blocks"));
            assert_eq!((engine.store().await, blocks() - before), (Ok(1), of_store));
            assert_eq!((engine.load().await, blocks() - before), (Ok(1), of_store + of_load));
            assert!(engine.holds(0..1));
        }
    }
}
