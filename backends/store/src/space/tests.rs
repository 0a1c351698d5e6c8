//! The allocator on folders that fail, or that cannot punch holes.

use super::*;

const LEN: NonZeroU32 = NonZeroU32::MIN;

fn take(space: &mut Space) -> Extent {
    assert!(space.admit(LEN));
    let Step::Taken(extent) = space.plan(LEN, &[true; 2]) else { panic!("no idle extent") };
    extent
}

#[test]
fn a_folder_is_avoided_for_a_while_and_only_if_another_remains() {
    let mut space = Space::new(1 << 20);
    space.add_folder(10, true);
    space.add_folder(10, true);
    space.avoid(0, Instant::now());
    assert_eq!([(); 3].map(|()| take(&mut space).folder()), [1; 3]);
    space.avoid(0, Instant::now().checked_sub(AVOIDANCE).unwrap());
    assert_eq!(take(&mut space).folder(), 0);
    space.avoid(0, Instant::now());
    space.avoid(1, Instant::now());
    assert_eq!(take(&mut space).folder(), 0);
}

#[test]
fn files_that_cannot_shrink_to_the_capacity_take_records_in_their_lowest_gaps() {
    let mut space = Space::new(10 * charge_for(LEN));
    space.add_folder(100, false);
    assert!([97, 99].iter().all(|&start| space.restore(Extent::new(0, start, LEN))));
    assert!(space.is_slow_to_shrink());
    assert_eq!([(); 3].map(|()| take(&mut space).blocks().start), [0, 1, 2]);
}

/// A file of 100 blocks with a record in every tenth, just given the room for one more.
fn shrinking(can_punch: bool) -> Space {
    let mut space = Space::new(1 << 20);
    space.add_folder(100, can_punch);
    assert!((9..100).step_by(10).all(|start| space.restore(Extent::new(0, start, LEN))));
    space.set_room(11 * charge_for(LEN));
    space
}

#[test]
fn a_put_or_a_removal_need_not_finish_a_resize_first() {
    let mut space = shrinking(true);
    while let Some(Shrink::Punch(folder, blocks)) = space.lower_limit() {
        space.punched(folder, blocks, true);
        assert!(space.shrink_to_fit().is_none());
        if space.areas[0].idle.total() > 0 {
            let extent = take(&mut space);
            space.free(extent);
        }
    }
    assert!(space.usage() <= space.room && space.limit == space.room);
}

#[test]
fn without_holes_a_record_at_the_end_stops_a_resize() {
    let mut space = shrinking(false);
    assert!(space.lower_limit().is_none() && space.is_slow_to_shrink());
    space.restore_room(1 << 20);
    assert!(!space.is_slow_to_shrink() && space.slack() > 0);
}

/// The blocks that a wipe erases, where none has I/O in flight.
fn wipe(space: &mut Space) -> Vec<u64> {
    space.begin_wipe();
    let mut erased = Vec::new();
    while let Some(erasure) = space.next_erasure(2) {
        erased.extend(erasure.blocks.clone());
        space.end_erasure(erasure, Some(Erased::Zeroed));
    }
    assert!(space.is_wiped());
    erased
}

#[test]
fn a_wipe_skips_blocks_that_are_known_to_be_clean() {
    let mut space = Space::new(1 << 20);
    space.add_folder(6, true);
    assert!(space.restore(Extent::new(0, 3, LEN)));
    assert_eq!(wipe(&mut space), [0, 1, 2, 4, 5]);
    assert!(wipe(&mut space).is_empty());
    space.free(Extent::new(0, 3, LEN));
    assert_eq!(wipe(&mut space), [3]);

    let extent = take(&mut space);
    space.free(extent);
    assert_eq!(take(&mut space), extent);
    space.overwritten(extent);
    assert!(wipe(&mut space).is_empty());
}
