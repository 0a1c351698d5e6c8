//! Blocks, and the pages under them.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use kvrack_backend::ErrorKind::{Full, Input};
use kvrack_memory::elastic::{KvOptions, PageAllocator};

use crate::rig::*;

pub(crate) fn trim_and_sleep_lower_the_resident_set_while_readers_go_on<D: Device>() {
    let rig = Rig::<D>::new(64);
    let (model, sleeper) = (rig.awake_model(), rig.awake_model());
    let (kv, addresses) = (model.kv(), sleeper.kv().layer_addresses());
    let blocks = kv.allocate(KV_PAGES * PER_PAGE).unwrap();
    let (live, dead) = blocks.split_at(PER_PAGE + 1);
    let weights = || rig.device.resident(sleeper.weights_address(), WEIGHTS * rig.page) / rig.page;
    rig.mark(kv, &blocks);

    let (stop, reads) = (AtomicBool::new(false), AtomicUsize::new(0));
    let read = || {
        while !stop.load(Relaxed) {
            let _lease = kv.lease(live).unwrap();
            assert!(rig.is_marked(kv, live));
            reads.fetch_add(1, Relaxed);
        }
    };
    thread::scope(|scope| {
        let readers = [scope.spawn(read), scope.spawn(read)];
        let let_them_read = || {
            let goal = reads.load(Relaxed) + 3;
            while reads.load(Relaxed) < goal && !readers.iter().any(|it| it.is_finished()) {
                thread::yield_now();
            }
        };
        let _stop = SetOnDrop(&stop);
        let_them_read();
        kv.free(dead).unwrap();
        assert_eq!(rig.resident(kv), [KV_PAGES; LAYERS]);
        kv.trim().unwrap();
        assert_eq!(rig.resident(kv), [2; LAYERS]);
        let_them_read();

        for _ in 0..2 {
            assert_eq!(sleeper.kv().layer_addresses(), addresses);
            rig.mark(sleeper.kv(), &sleeper.kv().allocate(3 * PER_PAGE).unwrap());
            assert_eq!((rig.resident(sleeper.kv()), weights()), (vec![3; LAYERS], WEIGHTS));
            sleeper.sleep(LONG).unwrap();
            assert_eq!((rig.resident(sleeper.kv()), weights()), (vec![0; LAYERS], 0));
            let_them_read();
            sleeper.wake().unwrap();
        }
    });
}

/// So that a failed assertion ends the readers too.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

pub(crate) fn the_thread_maps_ahead_and_bounds_the_idle_pages<D: Device>() {
    let rig = Rig::<D>::new(64);
    let kv = rig.allocator(|options| (options.map_ahead, options.max_idle) = (2, 3));
    let settled = || kv.settle().map(|()| queues(&kv)).unwrap();
    assert_eq!(settled(), [6, 2, 0]);

    // These need no mapping, and the thread does not insist on a mapper that fails.
    rig.mapper.fail(0..u64::MAX);
    let mut blocks = kv.allocate(2 * PER_PAGE).unwrap();
    assert_eq!((settled(), rig.mapper.faults()), ([6, 0, 2], 1));
    rig.mapper.fail(0..0);
    blocks.extend(kv.allocate(3 * PER_PAGE).unwrap());
    assert_eq!(settled(), [1, 2, 5]);

    kv.free(&blocks).unwrap();
    assert_eq!((settled(), rig.resident(&kv)), ([5, 3, 0], vec![3; LAYERS]));
    kv.trim().unwrap();
    assert_eq!((settled(), rig.used()), ([7, 1, 0], LAYERS));
    drop(kv);
    assert_eq!(rig.used(), 0);
}

pub(crate) fn the_fullest_page_fills_first_so_that_others_empty<D: Device>() {
    let rig = Rig::<D>::new(64);
    let kv = rig.allocator(|_| ());
    let blocks = kv.allocate(3 * PER_PAGE).unwrap();
    kv.free(&[0, 1, 2, 5, 8, 9].map(|index| blocks[index])).unwrap();
    let pages = kv.allocate(3).unwrap().into_iter().map(|block| block.index() / PER_PAGE);
    assert_eq!(pages.collect::<Vec<_>>(), [1, 2, 2]);
    kv.free(&[blocks[3]]).unwrap();
    assert_eq!(queues(&kv), [5, 1, 2]);
}

pub(crate) fn blocks_of_any_size_lie_in_one_array<D: Device>() {
    let rig = Rig::<D>::new(64);
    for (size, per_page, pages) in [(rig.page / 4 * 3, 4, 4), (rig.page * 2, 1, 10), (24, 0, 1)] {
        let kv = rig.allocator(|options| (options.blocks, options.block_size) = (5, size));
        assert!(per_page == 0 || kv.blocks_per_page() == per_page);
        let blocks: Vec<_> = (0..5).flat_map(|_| kv.allocate(1).unwrap()).collect();
        rig.mark(&kv, &blocks);
        assert!(rig.is_marked(&kv, &blocks));
        assert_eq!(rig.used(), pages * LAYERS);
        fails(kv.allocate(1), Full, "0 of 5 blocks");
    }
}

pub(crate) fn a_block_that_is_freed_while_leased_stays_put<D: Device>() {
    let rig = Rig::<D>::new(64);
    let kv = rig.allocator(|options| (options.min_pages, options.max_idle) = (0, 0));
    let blocks = kv.allocate(1).unwrap();
    rig.mark(&kv, &blocks);
    let lease = kv.lease(&blocks).unwrap();
    kv.free(&blocks).unwrap();
    let rest = kv.allocate(KV_PAGES * PER_PAGE - 1).unwrap();
    fails(kv.allocate(1), Full, "blocks are left");
    kv.free(&rest).unwrap();
    kv.trim().unwrap();
    assert!(rig.is_marked(&kv, &blocks) && rig.used() == LAYERS);
    drop(lease);
    kv.settle().unwrap();
    assert_eq!(rig.used(), 0);
}

pub(crate) fn misuse_is_an_error_that_changes_nothing<D: Device>() {
    let rig = Rig::<D>::new(3 * LAYERS + 1);
    let (kv, other) = (rig.allocator(|_| ()), rig.allocator(|_| ()));
    let (freed, foreign) = (kv.allocate(1).unwrap()[0], other.allocate(1).unwrap()[0]);
    kv.free(&[freed]).unwrap();
    let live = kv.allocate(1).unwrap()[0];
    assert_eq!([freed.index(), foreign.index()], [live.index(); 2]);
    let before = kv.usage();
    for void in [freed, foreign] {
        fails(kv.free(&[live, void]), Input, "not allocated");
        fails(kv.lease(&[live, void]), Input, "not allocated");
    }
    fails(kv.free(&[live, live]), Input, "twice");
    fails(kv.allocate(2 * PER_PAGE), Full, "the budget has 3 of 7 pages");
    fails(kv.allocate(usize::MAX), Full, "blocks are left");
    assert_eq!((kv.usage(), kv.holds(live), rig.used()), (before, true, 2 * LAYERS));

    let refuses = |change: fn(&mut KvOptions), text| {
        let mut options = rig.options();
        change(&mut options);
        fails(PageAllocator::new(rig.mapper.clone(), &rig.budget, &options), Input, text);
    };
    refuses(|options| options.layers = 0, "at least 1");
    refuses(|options| options.layers = 1 << 34, "at most");
    refuses(|options| options.blocks = usize::MAX, "blocks from 1");
    refuses(|options| options.block_size = usize::MAX, "address space");
    refuses(|options| options.min_pages = KV_PAGES + 1, "min_pages");
    refuses(|options| options.map_ahead = KV_PAGES + 1, "raise max_idle");
}
