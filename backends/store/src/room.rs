//! Carries out the allocator's plans: grows data files, punches holes and compacts tables.
//!
//! All of it blocks. Each step holds the lock on the tables, so that one thread at a time changes
//! the length of a file, and other calls go on between the steps.

use std::{io, num::NonZeroU32};

use kvrack_backend::{Error, ErrorKind, Result};

use crate::{
    config::MAX_FOLDERS,
    data::DataFile,
    extent::Extent,
    space::{Shrink, Space, Step},
    store::{ExtentStore, Files, Tables},
};

impl ExtentStore {
    /// Finds an extent for an admitted record. After a failure the record is withdrawn.
    pub(crate) fn place(&self, len: NonZeroU32) -> Result<Extent> {
        let placed = self.try_to_place(len).or_else(|error| {
            // On a full disk, the idle blocks may be just what is missing.
            if error.kind() != ErrorKind::Full || !self.trim()? {
                return Err(error);
            }
            self.try_to_place(len)
        });
        placed.inspect_err(|_| self.space.lock().withdraw(len))
    }

    /// Gives back what the files have over the capacity.
    pub(crate) fn shrink_to_fit(&self) -> Result<()> {
        self.shrink_while(Space::shrink_to_fit).map(drop)
    }

    /// Gives back what no record uses, fragments aside, and says whether there was any.
    pub(crate) fn trim(&self) -> Result<bool> {
        self.shrink_while(Space::trim)
    }

    /// Takes the step that `plan` gives, if any.
    pub(crate) fn shrink_once(
        &self,
        plan: impl Fn(&mut Space) -> Option<Shrink>,
    ) -> Option<Result<()>> {
        let tables = &mut self.tables.lock();
        let shrink = plan(&mut self.space.lock())?;
        Some(self.shrink(tables, shrink))
    }

    fn try_to_place(&self, len: NonZeroU32) -> Result<Extent> {
        let mut may_grow = [true; MAX_FOLDERS];
        let mut refusal = Error::new(ErrorKind::Full, "no free extent is long enough");
        loop {
            let tables = &mut self.tables.lock();
            let step = self.space.lock().plan(len, &may_grow);
            match step {
                Step::Taken(extent) => return Ok(extent),
                Step::Grow(extent, ahead) => match self.grow(extent, ahead) {
                    Ok(()) => return Ok(extent),
                    Err(error) => {
                        may_grow[extent.folder()] = false;
                        refusal = self.failed(extent.folder(), "growing the data file", error);
                    }
                },
                Step::Shrink(shrink) => self.shrink(tables, shrink)?,
                Step::Stuck => return Err(refusal),
            }
        }
    }

    /// Backs `extent` and, if the disk has room for them, the `planned` blocks after it.
    fn grow(&self, extent: Extent, planned: u64) -> io::Result<()> {
        let (Files { data, table, .. }, blocks) = (&self.folders[extent.folder()], extent.blocks());
        let reserve = |ahead| {
            let (data, blocks) = (DataFile(data.0.clone()), blocks.start..blocks.end + ahead);
            // A failure can leave part of the range backed.
            let reserve = move || data.reserve(&blocks).inspect_err(|_| drop(data.punch(&blocks)));
            table.1.call(reserve).map(|()| ahead)
        };
        let reserved = reserve(planned).or_else(|_| reserve(0));
        let mut space = self.space.lock();
        match reserved {
            Ok(ahead) => space.grown(extent, ahead, planned),
            Err(_) => space.not_grown(extent, planned),
        }
        reserved.map(drop)
    }

    fn shrink_while(&self, plan: impl Fn(&mut Space) -> Option<Shrink>) -> Result<bool> {
        let mut steps = std::iter::from_fn(|| self.shrink_once(&plan));
        steps.try_fold(false, |_, shrunk| shrunk.map(|()| true))
    }

    fn shrink(&self, tables: &mut Tables, shrink: Shrink) -> Result<()> {
        match shrink {
            Shrink::Punch(folder, blocks) => {
                let punched = self.folders[folder].data.punch(&blocks);
                self.space.lock().punched(folder, blocks, punched.is_ok());
                punched.map_err(|error| self.write_failed(folder, "punching a hole", error))
            }
            Shrink::Compact(folder) => self
                .compact(tables, folder)
                .map_err(|error| self.write_failed(folder, "compacting the table", error)),
        }
    }

    fn compact(&self, tables: &mut Tables, folder: usize) -> io::Result<()> {
        let table = &mut tables.by_folder[folder];
        let used = table.used();
        let (ids, beyond): (Vec<u32>, Vec<u32>) = (self.index.read().iter_from(0))
            .filter(|(_, _, entry)| entry.extent.folder() == folder && entry.slot >= used)
            .map(|(id, _, entry)| (id, entry.slot))
            .unzip();
        let moved = table.compact(&beyond, &self.folders[folder].ledger)?;
        let mut index = self.index.write();
        for (id, slot) in ids.into_iter().zip(moved) {
            if let Some(entry) = index.at_mut(id) {
                entry.slot = slot;
            }
        }
        self.space.lock().set_slots(folder, table.len());
        Ok(())
    }
}
