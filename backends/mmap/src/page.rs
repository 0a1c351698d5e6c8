//! A record's place in a blob, and a loan of it.
#![allow(unsafe_code)]

use std::{
    io,
    num::NonZeroU64,
    ops::Range,
    os::unix::fs::FileExt,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{Ordering::Acquire, fence},
    },
};

use kvrack_backend::{Buffer, Error, ErrorKind, Found, Header, Hint, Key, Memory, Read, Result};
use rustix::fs::{Advice, fadvise};

use crate::{
    blob::{BLOCK, Blob},
    claims::{Claim, Lent},
    head::{Head, page_len},
};

/// A head of one block, and the payload in the blocks after it.
///
/// The store holds one handle to it, and each read and loan another. Its space is given back only
/// when the store's is the last, and no loan of a closed store shares its claim.
pub(crate) struct Page {
    pub(crate) blob: Arc<Blob>,
    pub(crate) start: u64,
    /// The payload's.
    pub(crate) len: usize,
    pub(crate) header: Header,
    pub(crate) claim: Arc<Claim>,
}

impl Page {
    pub(crate) fn bytes(&self) -> Range<u64> {
        self.start..self.start + page_len(self.len)
    }

    /// With its padding.
    fn payload(&self) -> Range<u64> {
        self.start + BLOCK..self.bytes().end
    }

    pub(crate) fn is_in_use(self: &Arc<Self>) -> bool {
        let is_in_use = Arc::strong_count(self) > 1 || Arc::strong_count(&self.claim) > 1;
        // The last reader's reads come before whatever the caller now does to the page.
        fence(Acquire);
        is_in_use
    }

    pub(crate) fn write_payload(&self, payload: &[u8]) -> io::Result<()> {
        self.write_head(&Head::without_record(self.len))?;
        self.blob.write(payload, self.payload().start)
    }

    /// Makes it a record that the next start will find.
    pub(crate) fn commit(&self, key: Key, sequence: u64) -> io::Result<()> {
        self.write_head(&Head { sequence, len: self.len, key, header: self.header.clone() })
    }

    /// Undoes [`commit`](Self::commit), and leaves the payload to its readers.
    pub(crate) fn erase(&self) -> io::Result<()> {
        // A full copy-on-write file system refuses the write, and so does a blob that is cut.
        let punch = |_| self.blob.punch(&(self.start..self.payload().start));
        self.write_head(&Head::without_record(self.len)).or_else(punch)
    }

    fn write_head(&self, head: &Head) -> io::Result<()> {
        self.blob.write(&head.encode(self.blob.id, self.start), self.start)
    }

    /// Copies by a system call, so that a bad sector is an error and no signal.
    pub(crate) fn read(&self, mut read: Read) -> Result<Found> {
        read.check_fits(self.len)?;
        let into = &mut read.into.bytes_mut()?[..self.len];
        let copied = self.blob.file.read_exact_at(into, self.payload().start);
        self.check_whole(&read.key)?;
        copied.map_err(|it| Error::from(it).context(format!("reading record {}", read.key)))?;
        Ok(Found { header: self.header.clone(), buffer: read.into, len: self.len })
    }

    /// Every loan loads the page, as it may have left RAM since the last.
    pub(crate) fn lend(self: Arc<Self>, key: &Key) -> Result<Buffer> {
        let loaded = self.blob.load(&self.payload());
        self.check_whole(key)?;
        loaded.map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => Error::from(error).context(format!("lending {key}")),
            _ => Error::new(ErrorKind::Damaged, format!("record {key} cannot be read: {error}")),
        })?;
        Ok(Buffer::new(Loan(self)))
    }

    fn check_whole(&self, key: &Key) -> Result<()> {
        if self.blob.is_cut()? { Err(cut_off(key)) } else { Ok(()) }
    }

    pub(crate) fn hint(&self, hint: Hint) -> io::Result<()> {
        let (Blob { file, mapping, .. }, payload) = (&*self.blob, self.payload());
        match hint {
            Hint::Prefetch => mapping.prefetch(&payload),
            Hint::Purge => {
                mapping.release(&payload)?;
                // This drops only what the disk has too, and so nothing of an anonymous blob.
                let len = NonZeroU64::new(page_len(self.len));
                Ok(fadvise(file, self.start, len, Advice::DontNeed)?)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn as_lent(&self) -> Lent {
        let (blob, claim) = (self.blob.id.number, Arc::downgrade(&self.claim));
        Lent { blob, start: self.start, len: self.len, claim }
    }
}

fn cut_off(key: &Key) -> Error {
    Error::new(ErrorKind::Damaged, format!("record {key} is in a blob that was cut short"))
}

struct Loan(Arc<Page>);

// SAFETY: the handle keeps the blob mapped. A page is lent only once its payload is written, and
// while it is in use no store punches or reuses it: its claim keeps the folder from other processes,
// and binds the later owners in this one.
unsafe impl Memory for Loan {
    fn span(&self) -> NonNull<[u8]> {
        self.0.blob.mapping.span(&self.0.payload())
    }

    fn payload_len(&self) -> usize {
        self.0.len
    }
}
