//! After a wipe, no file holds a byte of a record that has gone. These hold for any store in a folder.

use std::{fs, path::Path, thread};

use crate::rig::{Disk, KIB, MIB, Sample, folder, record, samples, usage};

/// Those of `candidates` whose key, header or payload is found, in whole or in part, in some file.
pub(crate) fn found_in(folder: impl AsRef<Path>, candidates: &[Sample]) -> Vec<Sample> {
    // A blob may be deleted meanwhile.
    let read = |entry: std::io::Result<fs::DirEntry>| fs::read(entry.unwrap().path()).ok();
    let bytes = fs::read_dir(folder).unwrap().filter_map(read).collect::<Vec<_>>().concat();
    // Most of it is zeros, and searching text is fast also in a debug build.
    let blocks = bytes.chunks(4096).filter(|block| **block != [0; 4096]);
    let text: String = blocks.map(String::from_utf8_lossy).collect();
    let is_found = |&(number, len): &Sample| {
        let (record, in_payload) = (record((number, len)), format!("{number:011}/{len:010};"));
        [record.key.as_bytes(), record.header.as_bytes(), in_payload.as_bytes()]
            .iter()
            .any(|marker| text.contains(&*String::from_utf8_lossy(marker)))
    };
    candidates.iter().copied().filter(is_found).collect()
}

#[test]
pub(crate) fn removed_and_replaced_records_are_erased_and_their_neighbours_stay() {
    let (folder, capacity) = (folder(), 2 * MIB);
    let (disk, all) = (Disk::open(&folder, capacity), samples(1..13, 100 * KIB + 1));
    let (gone, mut kept): (Vec<_>, Vec<_>) = all.iter().partition(|(number, _)| number % 3 != 0);
    disk.put(&all);
    assert_eq!(found_in(&folder, &all), all);
    disk.remove(&gone);
    // It takes the start of a removed record's place, and leaves the rest.
    let replaced = std::mem::replace(&mut kept[0], (3, 5000));
    disk.put(&kept[..1]);
    disk.wipe();
    assert_eq!(found_in(&folder, &gone), []);
    disk.assert_holds(&kept);

    disk.remove(&kept[..1]);
    disk.wipe();
    assert_eq!(found_in(&folder, &[replaced, kept[0]]), []);
    disk.put(&gone);
    assert!(usage(&folder) <= capacity);
    drop(disk);
    Disk::open(&folder, capacity).assert_holds(&[&all[..2], &all[3..]].concat());
}

#[test]
fn what_an_earlier_run_has_removed_is_erased() {
    let (folder, all) = (folder(), samples(1..101, 5000));
    let (gone, kept): (Vec<_>, Vec<_>) = all.iter().partition(|(number, _)| number % 2 == 1);
    let disk = Disk::open(&folder, 2 * MIB);
    disk.put(&all);
    disk.remove(&gone);
    drop(disk);
    let disk = Disk::open(&folder, 2 * MIB);
    disk.wipe();
    assert_eq!(found_in(&folder, &all), kept);
    disk.assert_holds(&kept);
}

#[test]
fn puts_into_a_full_store_succeed_and_stay_whole_during_wipes() {
    let (folder, len) = (folder(), 40 * KIB);
    let capacity = Disk::open(&folder, MIB).charge([len; 24]);
    let disk = Disk::open(&folder, capacity);
    for round in 0..20 {
        let [old, new] = [0, 24].map(|at| samples(1 + at..25 + at, len - round));
        disk.put(&old);
        disk.remove(&old);
        thread::scope(|scope| {
            for half in new.chunks(12) {
                scope.spawn(|| half.chunks(2).for_each(|batch| disk.put(batch)));
            }
            disk.wipe();
            assert_eq!(found_in(&folder, &old), []);
        });
        disk.assert_holds(&new);
        assert!(usage(&folder) <= capacity);
        disk.remove(&new);
    }
}
