//! Why the latest chunks have left a tier, or have never got there.

use std::{collections::HashSet, time::Duration};

use kvrack_backend::Key;
use kvrack_index::TierSet;

use crate::{explanation::MissCause, saved::SavedDepartures};

/// They take 4 MiB.
const REMEMBERED: usize = 1 << 18;

#[derive(Clone, Copy)]
pub(crate) struct Departure {
    /// The first bytes of the key, which all ranks and layer groups of a chunk share.
    stem: u64,
    /// On the index's clock, which goes on across a reload.
    pub(crate) second: u32,
    pub(crate) cause: MissCause,
    pub(crate) tier: Option<u8>,
}

/// A ring. To add is cheap, since every eviction does, and to search reads all of it.
#[derive(Clone)]
pub(crate) struct Departures {
    ring: Vec<Departure>,
    /// Where the next one goes, and so the oldest, once the ring is full.
    next: usize,
}

impl Departures {
    pub(crate) fn new() -> Self {
        Self { ring: Vec::with_capacity(REMEMBERED), next: 0 }
    }

    pub(crate) fn add(&mut self, key: &Key, cause: MissCause, tier: Option<usize>, now: Duration) {
        let (second, tier) = (now.as_secs() as u32, tier.map(|tier| tier as u8));
        self.push(Departure { stem: stem(key), second, cause, tier });
    }

    pub(crate) fn save(&self) -> SavedDepartures {
        let mut causes = Vec::new();
        let describe = |&Departure { stem, second, cause, tier }: &Departure| {
            let known = causes.iter().position(|other| *other == cause);
            causes.extend(known.is_none().then_some(cause));
            (stem, second, known.unwrap_or(causes.len() - 1) as u8, tier)
        };
        let oldest_first = self.oldest_first().map(describe).collect();
        SavedDepartures { causes: serde_json::to_string(&causes).unwrap_or_default(), oldest_first }
    }

    /// Adds those of another manager, each of whose tiers may have a `successor` here.
    pub(crate) fn restore(
        &mut self,
        saved: &SavedDepartures,
        successor: impl Fn(usize) -> Option<usize>,
    ) {
        let causes: Vec<MissCause> = serde_json::from_str(&saved.causes).unwrap_or_default();
        for &(stem, second, cause, tier) in &saved.oldest_first {
            let cause = causes.get(usize::from(cause)).copied().unwrap_or(MissCause::Other);
            let tier = tier.and_then(|tier| successor(tier.into())).map(|tier| tier as u8);
            self.push(Departure { stem, second, cause, tier });
        }
    }

    fn push(&mut self, departure: Departure) {
        match self.ring.get_mut(self.next) {
            Some(oldest) => *oldest = departure,
            None => self.ring.push(departure),
        }
        self.next = (self.next + 1) % REMEMBERED;
    }

    /// The latest of any of these chunks.
    pub(crate) fn latest_of(&self, keys: &[Key]) -> Option<Departure> {
        let stems: HashSet<_> = keys.iter().map(stem).collect();
        self.oldest_first().rfind(|it| stems.contains(&it.stem)).copied()
    }

    /// What to blame for a `latest` departure. An eviction from the `ram` tiers has lost the chunk only
    /// because of a write budget, if the last that a slower tier did was to decline it.
    pub(crate) fn behind(&self, latest: Departure, ram: TierSet) -> Departure {
        let is_from_ram = |it: &Departure| it.tier.is_some_and(|tier| ram.contains(tier.into()));
        if latest.cause != MissCause::Evicted || !is_from_ram(&latest) {
            return latest;
        }
        let slower = self.oldest_first().rfind(|it| it.stem == latest.stem && !is_from_ram(it));
        slower.filter(|it| it.cause == MissCause::Declined).map_or(latest, |it| *it)
    }

    /// The second since which none has been forgotten.
    pub(crate) fn complete_since(&self) -> u32 {
        self.ring.get(self.next).map_or(0, |oldest| oldest.second)
    }

    fn oldest_first(&self) -> impl DoubleEndedIterator<Item = &Departure> {
        let (newer, older) = self.ring.split_at(self.next);
        older.iter().chain(newer)
    }
}

fn stem(key: &Key) -> u64 {
    u64::from_le_bytes(key.as_bytes().as_chunks().0[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_departure_counts_and_the_oldest_are_forgotten() {
        let (mut departures, [old, busy]) =
            (Departures::new(), [1, 2].map(|it| Key::new([it; 32])));
        departures.add(&old, MissCause::Dropped, None, Duration::from_secs(3));
        departures.add(&old, MissCause::Cleared, None, Duration::from_secs(4));
        assert_eq!(departures.latest_of(&[old]).map(|it| it.cause), Some(MissCause::Cleared));
        assert_eq!(departures.complete_since(), 0);
        for second in 10..10 + REMEMBERED as u64 {
            departures.add(&busy, MissCause::Evicted, Some(0), Duration::from_secs(second));
        }
        assert!(departures.latest_of(&[old]).is_none());
        assert_eq!(departures.latest_of(&[busy]).map(|it| it.second), Some(9 + REMEMBERED as u32));
        assert_eq!(departures.complete_since(), 10);
    }
}
