//! How far each scan has come.

use std::collections::{HashMap, VecDeque};

use kvrack_backend::{Cursor, Error, Key, Result};
use kvrack_lock::Mutex;

/// Nobody says when a scan is abandoned, so only the latest are remembered.
const MAX_SCANS: usize = 16;

/// What a cursor holds.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) scan: u64,
    pub(crate) step: u64,
    /// The fingerprint of the primaries, among which `node` is an index.
    pub(crate) primaries: u64,
    pub(crate) node: u64,
    /// The node's own cursor.
    pub(crate) position: u64,
}

impl Place {
    pub(crate) fn of(cursor: &Cursor) -> Result<Self> {
        let numbers = match cursor.0.as_chunks() {
            ([], []) => [fastrand::u64(..), 0, 0, 0, 0],
            (&[a, b, c, d, e], []) => [a, b, c, d, e].map(u64::from_le_bytes),
            _ => return Err(Error::input("the cursor is not one of this backend's")),
        };
        let [scan, step, primaries, node, position] = numbers;
        Ok(Self { scan, step, primaries, node, position })
    }

    pub(crate) fn cursor(self) -> Cursor {
        let Self { scan, step, primaries, node, position } = self;
        Cursor([scan, step, primaries, node, position].map(u64::to_le_bytes).concat())
    }
}

/// For each scan under way, the step that first met each key, since `SCAN` may repeat a name.
#[derive(Default)]
pub(crate) struct Scans(Mutex<VecDeque<(u64, HashMap<Key, u64>)>>);

impl Scans {
    /// Leaves in `keys` those that no other step has met.
    pub(crate) fn retain_new(
        &self,
        place: Place,
        is_last: bool,
        keys: &mut Vec<Key>,
    ) -> Result<()> {
        let mut scans = self.0.lock();
        let known = scans.iter().position(|(scan, _)| *scan == place.scan);
        let mut met = match known.and_then(|at| scans.remove(at)) {
            Some((_, met)) => met,
            None if place.step == 0 => HashMap::new(),
            None => {
                return Err(Error::input("the scan has ended or was displaced; start it again"));
            }
        };
        keys.retain(|key| *met.entry(*key).or_insert(place.step) == place.step);
        if !is_last {
            scans.push_front((place.scan, met));
            scans.truncate(MAX_SCANS);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_the_server_repeats_is_listed_once_also_if_a_step_is_retried() {
        let (scans, start) = (Scans::default(), Place::of(&Cursor::default()).unwrap());
        let step = |step, is_last, keys: &[u8]| {
            let mut keys = keys.iter().map(|byte| Key::new([*byte; 32])).collect();
            scans.retain_new(Place { step, ..start }, is_last, &mut keys).unwrap();
            keys.iter().map(|key| key.as_bytes()[0]).collect::<Vec<_>>()
        };
        assert_eq!(step(0, false, &[1, 2]), [1, 2]);
        assert_eq!(step(1, false, &[2, 3]), [3]);
        assert_eq!(step(1, false, &[2, 3]), [3]);
        assert_eq!(step(2, true, &[1, 3, 4]), [4]);
        assert!(scans.0.lock().is_empty());
    }
}
