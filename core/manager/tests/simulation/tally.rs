//! Counts of the faults that were injected and the checks that were made.

use std::fmt;

macro_rules! counts {
    (faults { $($fault:ident: $a:literal,)* } others { $($other:ident: $b:literal,)* }) => {
        /// Something that a run must have done at least once.
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Count { $($fault,)* $($other,)* }

        impl Count {
            pub(crate) const ALL: &[Self] = &[$(Self::$fault,)* $(Self::$other,)*];
            const FAULTS: &[Self] = &[$(Self::$fault,)*];
            const LABELS: &[&str] = &[$($a,)* $($b,)*];
        }
    };
}

counts! {
    faults {
        ErrorBefore: "calls failed before taking effect",
        ErrorAfter: "calls failed after taking effect",
        ItemError: "calls failed for one item",
        Full: "puts found no room",
        DamagedRead: "reads gave damaged bytes",
        ShortRead: "reads were short",
        Late: "calls were held past their deadline",
        Hang: "calls hung",
        DamagedRecord: "records were damaged at rest",
        LostRecord: "records were lost",
        Kill: "kills",
        PowerLoss: "power losses",
    }
    others {
        Step: "steps",
        Close: "closes",
        Cancel: "clients were dropped midway",
        ForeignPut: "records were uploaded by other hosts",
        Checked: "loaded chunks were compared byte for byte",
        Borrowed: "of those were borrowed",
        AfterClear: "of those were checked against a finished clear",
        OwedByLease: "of those were owed by a lease",
        Durable: "chunks were owed by a flush, and were durable when it returned",
        OwedHit: "flushed chunks were owed to a lookup or a claim",
        OwedAfterKill: "flushed chunks were loaded after a kill",
        OwedAfterPowerLoss: "flushed chunks were loaded after a power loss",
        NearCapacity: "puts left the disk over three quarters full, and within its capacity",
        Shrink: "steps were checked during a shrink",
        ConcurrentWrite: "puts and removes began beside another, with no key in common",
        Deadline: "operations waited for a whole timeout, and ended in time",
        Healed: "checks at rest began with a tier that was not ready",
        Rest: "checks at rest",
    }
}

pub(crate) struct Tally([u64; Count::ALL.len()]);

impl Default for Tally {
    fn default() -> Self {
        Self([0; Count::ALL.len()])
    }
}

impl Tally {
    pub(crate) fn add(&mut self, count: Count, amount: impl Into<usize>) {
        self.0[count as usize] += amount.into() as u64;
    }

    pub(crate) fn note(&mut self, count: Count) {
        self.0[count as usize] += 1;
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.0[count as usize]
    }

    pub(crate) fn faults(&self) -> u64 {
        Count::FAULTS.iter().map(|count| self.get(*count)).sum()
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .zip(Count::LABELS)
            .try_for_each(|(sum, label)| writeln!(f, "{sum:>11} {label}"))
    }
}
