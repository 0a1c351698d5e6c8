//! Random work with loans, hints and reopens agrees with a plain map, within the capacity.

use std::collections::BTreeMap;

use kvrack_backend::{Buffer, ErrorKind, Hint};
use serde_json::{Value, json};

use crate::{
    rig::{Disk, KIB, MIB, Sample, folder, samples, usage},
    subject::{assert_is, index},
};

#[derive(Default)]
struct Model {
    /// Each record's length, and its loan if it has one.
    records: BTreeMap<u64, (usize, Option<Buffer>)>,
    /// Loans of records that are gone, which take space.
    removed: Vec<(Sample, Buffer)>,
}

impl Model {
    fn samples(&self) -> Vec<Sample> {
        self.records.iter().map(|(&number, &(len, _))| (number, len)).collect()
    }

    fn lens(&self) -> impl Iterator<Item = usize> {
        let removed = self.removed.iter().map(|(sample, _)| sample.1);
        self.records.values().map(|record| record.0).chain(removed)
    }

    fn remove(&mut self, number: u64) {
        if let Some((len, Some(loan))) = self.records.remove(&number) {
            self.removed.push(((number, len), loan));
        }
    }

    fn step(&mut self, disk: &Disk, capacity: usize, random: &mut fastrand::Rng) {
        let longest = [4 * KIB, 40 * KIB, 600 * KIB][random.usize(..3)];
        let (number, len) = (random.u64(..60), random.usize(1..=longest));
        let fits = disk.charge(self.lens().chain([len])) <= capacity;
        match (random.usize(..10), self.records.get_mut(&number)) {
            (0..3, _) => {
                disk.remove(&[(number, 1)]);
                self.remove(number);
            }
            (3..5, Some((len, loan))) => *loan = Some(disk.borrow((number, *len))),
            (5, _) => disk.hint((number, 1), [Hint::Purge, Hint::Prefetch][len % 2]),
            (6, _) => self.removed.pop().iter().for_each(|(it, loan)| assert_is(loan, *it)),
            _ if fits => {
                disk.put(&[(number, len)]);
                self.remove(number);
                self.records.insert(number, (len, None));
            }
            _ => {
                let refusal = disk.try_put(&[(number, len)]).remove(0).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::Full);
            }
        }
    }

    fn take_loans(&mut self) -> Vec<(Sample, Buffer)> {
        let lent = self
            .records
            .iter_mut()
            .filter_map(|(&it, (len, loan))| Some(((it, *len), loan.take()?)));
        lent.chain(self.removed.drain(..)).collect()
    }
}

fn agrees_with_a_map(seed: u64, is_anonymous: bool) {
    let (folder, mut random) = (folder(), fastrand::Rng::with_seed(seed));
    let path = if is_anonymous { Value::Null } else { json!(folder.path()) };
    let (mut model, mut old_loans) = (Model::default(), Vec::new());
    for _ in 0..6 {
        let capacity = random.usize(MIB / 2..3 * MIB);
        let disk = Disk::open_with(json!({"path": path, "blob_size": "256KiB"}), capacity).unwrap();
        assert_eq!(disk.notices(), "");
        disk.assert_holds(&model.samples());
        while disk.charge(model.lens()) > capacity {
            if let Some((sample, loan)) = model.removed.pop() {
                assert_is(&loan, sample);
                continue;
            }
            let number = *model.records.keys().next().unwrap();
            disk.remove(&[(number, 1)]);
            model.remove(number);
        }
        disk.flush();
        for _ in 0..300 {
            model.step(&disk, capacity, &mut random);
            assert!(usage(&folder) <= capacity);
        }
        disk.assert_holds(&model.samples());
        if random.bool() {
            disk.close();
        }
        if is_anonymous {
            old_loans.extend(model.take_loans());
            model.records.clear();
        }
    }
    old_loans.extend(model.take_loans());
    assert!(!old_loans.is_empty());
    old_loans.iter().for_each(|(sample, loan)| assert_is(loan, *sample));
}

#[test]
fn files_agree_with_a_map() {
    agrees_with_a_map(1, false);
}

#[test]
fn anonymous_blobs_agree_with_a_map() {
    agrees_with_a_map(2, true);
}

#[test]
fn a_large_record_fits_among_fragments_and_blobs_come_and_go_on_demand() {
    let (folder, capacity) = (folder(), 4 * MIB);
    let (disk, small) = (Disk::open(&folder, capacity), samples(0..440, 100));
    let blobs = || index(&folder)["blobs"].as_array().unwrap().len();
    assert_eq!(blobs(), 0);
    disk.put(&small);
    assert!(usage(&folder) <= capacity && disk.charge([100; 450]) > capacity);

    let (mut kept, gone): (Vec<_>, Vec<_>) = small.iter().partition(|sample| sample.0 % 8 == 0);
    disk.remove(&gone);
    kept.push((440, 3 * MIB + 400 * KIB));
    disk.put(&kept[55..]);
    disk.assert_holds(&kept);
    assert!(usage(&folder) <= capacity);
    assert_eq!(blobs(), 15);

    disk.remove(&kept);
    assert_eq!((blobs(), folder.path().read_dir().unwrap().count()), (0, 1));
}
