//! A folder's table: a file of numbered slots, written through the page cache.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    os::unix::fs::FileExt,
    sync::Arc,
};

use kvrack_collections::FreeSpace;
use rustix::io::{ReadWriteFlags, preadv2};

use crate::{
    deadline::Deadline,
    format::{SLOT_LEN, SLOTS_AT, SlotBytes, VACANT},
    ledger::Ledger,
};

/// The most slots in one read or write.
const RUN: usize = 1024;

/// Reading and writing slots by number.
#[derive(Clone)]
pub(crate) struct TableFile(pub(crate) Arc<File>, pub(crate) Deadline);

impl TableFile {
    /// A slot, if reading it needs no wait.
    pub(crate) fn read_cached(&self, number: u32) -> Option<SlotBytes> {
        let mut bytes = VACANT;
        let into = &mut [IoSliceMut::new(&mut bytes)];
        let read = preadv2(&self.0, into, offset(number), ReadWriteFlags::NOWAIT);
        (read == Ok(SLOT_LEN)).then_some(bytes)
    }

    /// The slots with these numbers. What lies past the end of the file reads as zeros.
    pub(crate) fn read(&self, numbers: &[u32]) -> io::Result<Vec<SlotBytes>> {
        let mut slots = vec![VACANT; numbers.len()];
        for (first, at) in runs(numbers) {
            match self.0.read_exact_at(slots[at].as_flattened_mut(), offset(first)) {
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
                _ => {}
            }
        }
        Ok(slots)
    }

    fn write(&self, numbers: &[u32], slots: &[SlotBytes]) -> io::Result<()> {
        if numbers.is_empty() {
            return Ok(());
        }
        let (file, numbers, slots) =
            (self.0.clone(), numbers.to_vec(), slots[..numbers.len()].to_vec());
        self.1.call(move || {
            runs(&numbers).try_for_each(|(first, at)| {
                file.write_all_at(slots[at].as_flattened(), offset(first))
            })
        })
    }

    /// Cuts off all slots from this number on.
    fn cut(&self, len: u32) -> io::Result<()> {
        let file = self.0.clone();
        self.1.call(move || file.set_len(offset(len)))
    }
}

/// Which slots are in use. Every change to the file goes through here.
pub(crate) struct Table {
    file: TableFile,
    len: u32,
    vacant: FreeSpace,
    /// Slots of no record that may still hold one, because erasing them failed.
    stale: Vec<u32>,
}

impl Table {
    /// Reads a table, and shows `visit` each slot that is not vacant.
    pub(crate) fn load(
        file: TableFile,
        mut visit: impl FnMut(u32, &SlotBytes),
    ) -> io::Result<Self> {
        let len = file.0.metadata()?.len().saturating_sub(SLOTS_AT).div_ceil(SLOT_LEN as u64);
        let len = u32::try_from(len).map_err(|_| io::ErrorKind::FileTooLarge)?;
        let mut vacant = FreeSpace::default();
        for first in (0..len).step_by(RUN) {
            let numbers: Vec<u32> = (first..len).take(RUN).collect();
            for (&number, bytes) in numbers.iter().zip(&file.read(&numbers)?) {
                match bytes {
                    &VACANT => vacant.free(number.into()..u64::from(number) + 1),
                    bytes => visit(number, bytes),
                }
            }
        }
        Ok(Self { file, len, vacant, stale: Vec::new() })
    }

    /// The number of slots in the file, vacant ones included.
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// The number of slots that hold a record.
    pub(crate) fn used(&self) -> u32 {
        self.len - self.vacant.total() as u32 - self.stale.len() as u32
    }

    /// Writes all of `slots` and gives their numbers, or else none of them.
    pub(crate) fn insert(&mut self, slots: &[SlotBytes]) -> io::Result<Vec<u32>> {
        let reused = slots.iter().map_while(|_| self.vacant.allocate(1));
        let mut numbers: Vec<u32> = reused.map(|number| number as u32).collect();
        let reused = numbers.len();
        numbers.extend((self.len..u32::MAX).take(slots.len() - reused));
        let written = match numbers.len() == slots.len() {
            true => self.file.write(&numbers, slots),
            false => Err(io::ErrorKind::FileTooLarge.into()),
        };
        // On a full disk, slots past the old end can be cut off but not erased.
        if written.is_err() && self.file.cut(self.len).is_ok() {
            numbers.truncate(reused);
        }
        self.len += (numbers.len() - reused) as u32;
        match written {
            Ok(()) => Ok(numbers),
            Err(error) => self.erase(numbers).and(Err(error)),
        }
    }

    /// Makes slots vacant. After a failure, the next call tries them again.
    pub(crate) fn erase(&mut self, numbers: impl IntoIterator<Item = u32>) -> io::Result<()> {
        self.stale.extend(numbers);
        self.stale.sort_unstable();
        let zeros = vec![VACANT; self.stale.len().min(RUN)];
        self.stale.chunks(RUN).try_for_each(|numbers| self.file.write(numbers, &zeros))?;
        for number in std::mem::take(&mut self.stale) {
            self.vacant.free(number.into()..u64::from(number) + 1);
        }
        Ok(())
    }

    /// Leaves slots to the next [`erase`](Self::erase).
    pub(crate) fn erase_later(&mut self, numbers: impl IntoIterator<Item = u32>) {
        self.stale.extend(numbers);
    }

    /// Writes every slot again, so that the next sync covers pages whose write-back once failed.
    pub(crate) fn rewrite(&self) -> io::Result<()> {
        (0..self.len).step_by(RUN).try_for_each(|first| {
            let numbers: Vec<u32> = (first..self.len).take(RUN).collect();
            self.file.write(&numbers, &self.file.read(&numbers)?)
        })
    }

    /// Cuts the file down to the slots in use. `beyond` are all of those that are numbered
    /// [`used`](Self::used) or higher; the result is where each of them went.
    pub(crate) fn compact(&mut self, beyond: &[u32], ledger: &Ledger) -> io::Result<Vec<u32>> {
        self.erase([])?;
        let used = self.used();
        let vacant = self.vacant.by_len().flatten().map(|number| number as u32);
        let mut targets: Vec<u32> = vacant.filter(|&number| number < used).collect();
        targets.sort_unstable();
        if let Err(error) = self.move_and_cut(beyond, &targets, used, ledger) {
            for &number in &targets {
                self.vacant.take(number.into()..u64::from(number) + 1);
            }
            return self.erase(targets).and(Err(error));
        }
        (self.len, self.vacant) = (used, FreeSpace::default());
        Ok(targets)
    }

    fn move_and_cut(&self, from: &[u32], to: &[u32], len: u32, ledger: &Ledger) -> io::Result<()> {
        for (from, to) in from.chunks(RUN).zip(to.chunks(RUN)) {
            self.file.write(to, &self.file.read(from)?)?;
        }
        if !from.is_empty() {
            // The originals may have been flushed, so the copies must be safe before they go.
            ledger.sync(&self.file.0)?;
        }
        self.file.0.set_len(offset(len))
    }
}

fn offset(number: u32) -> u64 {
    SLOTS_AT + u64::from(number) * SLOT_LEN as u64
}

/// Each run of consecutive numbers: its first, and where it is in the list.
fn runs(numbers: &[u32]) -> impl Iterator<Item = (u32, std::ops::Range<usize>)> {
    numbers.chunk_by(|&a, &b| a + 1 == b).scan(0, |done, run| {
        *done += run.len();
        Some((run[0], *done - run.len()..*done))
    })
}
