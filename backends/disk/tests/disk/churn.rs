//! Several threads at once on a store that is full.

use kvrack_backend::ErrorKind;

use crate::rig::{Disk, KIB, MIB, folder, samples, usage};

#[test]
fn readers_see_whole_records_while_others_churn_a_full_store() {
    let (folder, capacity) = (folder(), 4 * MIB);
    let disk = Disk::open(&folder, capacity);
    let len_of = |number: u64| [100, 100, 20 * KIB, MIB / 2][number as usize / 400];
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (disk, mut random) = (&disk, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..100 {
                    let first = random.u64(..80) * 20;
                    let count = if len_of(first) > 100 { 2 } else { 20 };
                    let batch = samples(first..first + count, len_of(first));
                    let mut errors = disk.try_put(&batch).into_iter().filter_map(Result::err);
                    assert_eq!(errors.find(|error| error.kind() != ErrorKind::Full), None);
                    let others: Vec<_> = (0..1600).step_by(20).map(|it| (it, len_of(it))).collect();
                    let others = random.choose_multiple(others, 8);
                    assert!(disk.get(&others).iter().all(Result::is_ok));
                    disk.remove(&others);
                }
            });
        }
    });
    assert!(usage(&folder) <= capacity);
    let held = disk.scan();
    drop(disk);
    Disk::open(&folder, capacity).assert_holds(&held);
}
