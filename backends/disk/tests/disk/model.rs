//! Random work with reopens and resizes agrees with a plain map, and stays within the capacity.

use std::collections::BTreeMap;

use kvrack_backend::ErrorKind;
use serde_json::json;

use crate::rig::{Disk, KIB, MIB, Sample, folder, usage};

fn agrees_with_a_map(seed: u64, io: &str, folders: usize) {
    let (folder, mut random) = (folder(), fastrand::Rng::with_seed(seed));
    let paths: Vec<_> = (0..folders).map(|it| folder.path().join(it.to_string())).collect();
    let (mut model, options) = (BTreeMap::<u64, usize>::new(), json!({"path": paths, "io": io}));
    for _ in 0..8 {
        let mut capacity = random.usize(MIB / 2..4 * MIB);
        let disk = Disk::open_with(options.clone(), capacity).unwrap();
        disk.assert_holds(&Vec::from_iter(model.clone()));
        while disk.charge(model.values().copied()) > capacity {
            disk.remove(&[model.pop_first().unwrap()]);
        }
        for _ in 0..25 {
            let (count, longest) =
                [(300, 4 * KIB), (20, 64 * KIB), (2, 2 * MIB)][random.usize(..3)];
            let mut sample = |_| (random.u64(..700), random.usize(1..=longest));
            let batch: Vec<Sample> = (0..count).map(&mut sample).collect();
            if random.bool() {
                put(&disk, capacity, &mut model, &batch);
            } else {
                disk.remove(&batch);
                model.retain(|number, _| batch.iter().all(|sample| sample.0 != *number));
            }
            if random.usize(..4) == 0 {
                capacity = random.usize(MIB / 2..4 * MIB);
                while disk.charge(model.values().copied()) > capacity {
                    assert_eq!(disk.resize(capacity).unwrap_err().kind(), ErrorKind::Full);
                    let evicted = random.choose_multiple(model.clone(), model.len().div_ceil(4));
                    disk.remove(&evicted);
                    model.retain(|&number, &mut len| !evicted.contains(&(number, len)));
                }
                disk.resize(capacity).unwrap();
            }
            assert!(usage(&folder) <= capacity);
        }
        disk.assert_holds(&Vec::from_iter(model.clone()));
        if random.bool() {
            disk.close();
        }
    }
}

/// A record that is being replaced counts until its batch has ended.
fn put(disk: &Disk, capacity: usize, model: &mut BTreeMap<u64, usize>, batch: &[Sample]) {
    let mut charge = disk.charge(model.values().copied());
    for (&(number, len), result) in batch.iter().zip(disk.try_put(batch)) {
        let with_it = charge + disk.charge([len]) - disk.charge([]);
        if with_it <= capacity {
            result.unwrap();
            model.insert(number, len);
            charge = with_it;
        } else {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Full);
        }
    }
}

#[test]
fn one_folder_with_the_best_engine_agrees_with_a_map() {
    agrees_with_a_map(1, "auto", 1);
}

#[test]
fn three_folders_with_threads_agree_with_a_map() {
    agrees_with_a_map(2, "threads", 3);
}
