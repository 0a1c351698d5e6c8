//! The pool keeps to its capacity, and its buffers to their own bytes.
#![cfg(test)]

use std::{
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
    sync::mpsc,
};

use kvrack_backend::{Buffer, BufferMut, ErrorKind};
use kvrack_memory::{Numa, Pool, PoolOptions, Shortage, View};
use tokio::runtime::{Builder, Handle};

const MIB: usize = 1 << 20;

fn pool(capacity: usize, preallocate: bool) -> Pool {
    let capacity = capacity as u64;
    let options = PoolOptions { capacity, preallocate, hugepages: Some(false), numa: Numa::Auto };
    Pool::new(&options, Handle::current()).unwrap()
}

async fn reserve(pool: &Pool, len: usize) -> Option<BufferMut> {
    loop {
        let changed = pool.changed();
        match pool.reserve(len) {
            Ok(buffer) => return Some(buffer),
            Err(Shortage::Growing) => changed.await,
            Err(Shortage::Full) => return None,
        }
    }
}

async fn fill(pool: &Pool, len: usize) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    while let Some(mut buffer) = reserve(pool, len).await {
        buffer.bytes_mut().unwrap().fill(buffers.len() as u8);
        buffers.push(buffer.seal());
    }
    buffers
}

#[tokio::test]
async fn grows_to_its_capacity_and_no_further() {
    let pool = pool(9 * MIB, false);
    assert_eq!(pool.usage().mapped, 0);
    let buffers = fill(&pool, 3 * MIB / 4 - 1).await;
    assert_eq!((buffers.len(), pool.usage().mapped), (12, 9 * MIB as u64));
    for (number, buffer) in buffers.iter().enumerate() {
        assert!(buffer.is_aligned());
        assert!(buffer.bytes().unwrap().iter().all(|byte| *byte == number as u8));
    }
    drop(buffers);
    assert_eq!(pool.usage().used, 0);
}

#[tokio::test]
async fn empty_segments_make_way_for_a_longer_one() {
    let pool = pool(8 * MIB, false);
    drop(fill(&pool, 4096).await);
    assert!(reserve(&pool, 8 * MIB).await.is_some());
    assert!(reserve(&pool, 8 * MIB + 1).await.is_none());
}

#[tokio::test]
async fn moving_what_a_fence_encloses_makes_room() {
    for preallocate in [false, true] {
        let pool = pool(8 * MIB, preallocate);
        let mut kept: Vec<_> = fill(&pool, 4096).await.into_iter().step_by(4).collect();
        assert!(reserve(&pool, 3 * MIB).await.is_none());
        assert!(pool.fence(3 * MIB, &[]).is_none());

        let fence = pool.fence(3 * MIB, &kept).unwrap();
        for buffer in kept.iter_mut().filter(|buffer| fence.encloses(buffer)) {
            *buffer = pool.reserve(4096).unwrap().seal();
            assert!(!fence.encloses(buffer));
        }
        drop(fence);
        assert!(reserve(&pool, 3 * MIB).await.is_some());
    }
}

#[tokio::test]
async fn a_buffer_outlives_its_pool() {
    let mut buffer = pool(MIB, true).reserve(100).unwrap();
    buffer.bytes_mut().unwrap().fill(7);
    assert_eq!(buffer.seal().bytes().unwrap(), [7; 100]);
}

#[tokio::test]
async fn what_the_machine_lacks_is_refused_by_its_key() {
    let node = PoolOptions { capacity: 4096, numa: Numa::Node(5000), ..PoolOptions::default() };
    let huge = PoolOptions { capacity: 1 << 60, hugepages: Some(true), ..PoolOptions::default() };
    for (options, key) in [(node, "pool.numa"), (huge, "pool.hugepages")] {
        let error = Pool::new(&options, Handle::current()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().starts_with(key), "{error}");
    }
}

#[tokio::test]
#[allow(unsafe_code)]
async fn a_view_lends_the_pools_bytes_and_nothing_outside_its_segment() {
    let pool = pool(2 * MIB, true);
    let last = fill(&pool, MIB).await.pop().unwrap();
    let at = last.placement().unwrap();
    let view = View::new(pool.export(at.segment).unwrap(), ()).unwrap();
    // SAFETY: `last` is sealed, and outlives the loans.
    let lend = |len| unsafe { view.lend(at, len, ()) }.map(Buffer::new);
    assert!(lend(MIB).unwrap().bytes().unwrap() == last.bytes().unwrap());
    assert!(lend(2 * MIB + 1).is_none() && lend(usize::MAX).is_none());
}

#[tokio::test]
async fn a_retired_segment_gives_up_its_pages_though_another_process_holds_it() {
    let pool = pool(4 * MIB, false);
    let segment = fill(&pool, MIB).await[0].placement().unwrap().segment;
    let (file, retirements) = (File::from(pool.export(segment).unwrap()), pool.retirements());
    assert!(file.metadata().unwrap().blocks() > 0);
    assert!(reserve(&pool, 4 * MIB).await.is_some());
    assert!(retirements.has_changed().unwrap() && !pool.has_segment(segment));
    assert_eq!(file.metadata().unwrap().blocks(), 0);
}

#[test]
fn a_preallocated_pool_waits_for_the_segment_that_a_reservation_has_asked_for() {
    let runtime = Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let pool = pool(4 * MIB, true);
        // It takes the only thread on which the pool can grow.
        let (gate, closed) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || closed.recv());
        pool.resize(3 * MIB as u64).unwrap();
        assert_eq!(pool.reserve(MIB).err(), Some(Shortage::Growing));
        assert!(pool.sweep());
        assert_eq!(pool.usage().mapped, MIB as u64);
        tokio::join!(
            async {
                pool.preallocated().await;
                assert_eq!(pool.usage().mapped, 3 * MIB as u64);
            },
            async { drop(gate) }
        );
    });
}

#[tokio::test]
async fn small_resizes_do_not_cut_the_pool_into_ever_more_segments() {
    let (capacity, step) = (4 * MIB, 8192);
    let (pool, mut held) = (pool(capacity, true), Vec::new());
    for _ in 0..20 {
        pool.resize((capacity + step) as u64).unwrap();
        held.push(pool.reserve(step).unwrap().seal());
        pool.resize(capacity as u64).unwrap();
        for buffer in held.iter_mut().filter(|buffer| pool.is_leaving(buffer)) {
            *buffer = pool.reserve(step).unwrap().seal();
        }
        assert!(pool.sweep());
    }
    assert_eq!((0..100).filter(|segment| pool.has_segment(*segment)).count(), 1);
}

const SECRET: u8 = 0xa5;

async fn filled(pool: &Pool, len: usize, byte: u8) -> Buffer {
    let mut buffer = reserve(pool, len).await.unwrap();
    buffer.bytes_mut().unwrap().fill(byte);
    buffer.seal()
}

async fn secrets(pool: &Pool, count: usize, len: usize) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    while buffers.len() < count {
        buffers.push(filled(pool, len, SECRET).await);
    }
    buffers
}

/// How many bytes of all its segments are `SECRET`, as another process would find them.
fn secret_bytes(pool: &Pool) -> usize {
    let count = |file: File| {
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        bytes.iter().filter(|byte| **byte == SECRET).count()
    };
    (0..100).filter_map(|segment| pool.export(segment).ok()).map(File::from).map(count).sum()
}

#[tokio::test]
async fn a_wipe_zeroes_what_is_free_and_spares_what_is_held() {
    let pool = pool(16 * MIB, false);
    for len in [5000, MIB + 1] {
        let held: Vec<_> = secrets(&pool, 6, len).await.into_iter().step_by(2).collect();
        assert_eq!(secret_bytes(&pool), 6 * len);
        pool.wipe().await;
        assert_eq!(secret_bytes(&pool), 3 * len);
        assert!(held.iter().all(|buffer| buffer.bytes().unwrap() == vec![SECRET; len]));
        drop(held);
        pool.wipe().await;
        assert_eq!((secret_bytes(&pool), pool.usage().used), (0, 0));
    }
}

#[tokio::test]
async fn a_wipe_skips_memory_that_was_never_used_or_is_wiped_already() {
    let pool = pool(8 * MIB, true);
    drop(filled(&pool, MIB, 1).await);
    pool.wipe().await;
    // No buffer has written these, so only a needless write would change them.
    let file = File::from(pool.export(0).unwrap());
    for offset in [0, 5 * MIB] {
        file.write_all_at(&[SECRET], offset as u64).unwrap();
    }
    pool.wipe().await;
    assert_eq!(secret_bytes(&pool), 2);
}

#[tokio::test]
async fn a_wipe_reaches_behind_a_fence_and_into_leaving_segments() {
    for is_fenced in [true, false] {
        let pool = pool(4 * MIB, true);
        let held: Vec<_> = secrets(&pool, 4, MIB).await.into_iter().step_by(2).collect();
        let _fence = is_fenced.then(|| pool.fence(3 * MIB, &held).unwrap());
        if !is_fenced {
            pool.resize(MIB as u64).unwrap();
            assert!(pool.is_leaving(&held[0]));
        }
        pool.wipe().await;
        assert_eq!(secret_bytes(&pool), 2 * MIB);
    }
}

#[test]
fn a_marked_buffer_is_zeroed_on_another_thread_before_it_is_given_out_again() {
    let runtime = Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let pool = pool(2 * MIB, true);
        let buffer = filled(&pool, 2 * MIB, SECRET).await;
        pool.wipe_on_release(&buffer);
        pool.wipe_on_release(&vec![SECRET].into());
        pool.wipe().await;
        assert_eq!(secret_bytes(&pool), 2 * MIB);

        // It takes the only thread on which the pool can zero.
        let (gate, closed) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || closed.recv());
        drop(buffer);
        assert_eq!((secret_bytes(&pool), pool.usage().used), (2 * MIB, 0));
        assert_eq!(pool.reserve(1).err(), Some(Shortage::Growing));
        drop(gate);
        let _next = reserve(&pool, 2 * MIB).await.unwrap();
        assert_eq!(secret_bytes(&pool), 0);
    });
}

#[tokio::test]
async fn a_wipe_waits_for_marked_buffers_that_have_dropped() {
    let pool = pool(16 * MIB, true);
    for buffer in secrets(&pool, 4096, 4096).await {
        pool.wipe_on_release(&buffer);
    }
    pool.wipe().await;
    assert_eq!(secret_bytes(&pool), 0);
    assert!(pool.reserve(16 * MIB).is_ok());
}

#[test]
fn a_buffer_that_is_reserved_ahead_of_a_wipe_and_never_filled_leaves_no_secret() {
    let runtime = Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let pool = pool(2 * MIB, true);
        drop(filled(&pool, 2 * MIB, SECRET).await);
        let (gate, closed) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || closed.recv());
        let ((), unfilled) = tokio::join!(biased; pool.wipe(), async {
            let unfilled = pool.reserve(MIB).unwrap();
            drop(gate);
            unfilled
        });
        drop(unfilled);
        let _next = reserve(&pool, 2 * MIB).await.unwrap();
        assert_eq!(secret_bytes(&pool), 0);
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn buffers_stay_whole_while_wipes_go_on() {
    let pool = pool(32 * MIB, true);
    let churn = |seed: u8| {
        let pool = pool.clone();
        tokio::spawn(async move {
            let mut random = fastrand::Rng::with_seed(seed.into());
            for _ in 0..500 {
                let buffer = filled(&pool, random.usize(1..2 * MIB), seed).await;
                if random.bool() {
                    pool.wipe_on_release(&buffer);
                }
                tokio::task::yield_now().await;
                assert!(buffer.bytes().unwrap() == vec![seed; buffer.len()]);
            }
        })
    };
    let tasks = [1, 2, SECRET].map(churn);
    while !tasks.iter().all(|task| task.is_finished()) {
        tokio::join!(pool.wipe(), pool.wipe());
    }
    for task in tasks {
        task.await.unwrap();
    }
    pool.wipe().await;
    assert_eq!((secret_bytes(&pool), pool.usage().used), (0, 0));
}
