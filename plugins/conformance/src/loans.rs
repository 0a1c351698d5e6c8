//! Every buffer that the suite lends. Guard bytes lie around it, and it is overwritten and kept
//! for a while once it is back, so that a stray access shows and harms nothing.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    mem,
    ops::Range,
    ptr::NonNull,
    slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use kvrack_backend::{ALIGNMENT, Buffer, BufferMut, Location, Memory, Placement, Result, Segment};
use kvrack_lock::Mutex;

/// On each side. It takes the whole overrun of a backend that ignores a short buffer's length.
const GUARD_LEN: usize = 2 * ALIGNMENT;
const GUARD: u8 = 0xA5;
/// What fills a buffer that is back.
const RETURNED: u8 = 0xDD;

/// A way to misuse a buffer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Misuse {
    Overrun,
    PayloadChanged,
    LateWrite,
}

#[derive(Default)]
pub(crate) struct Loans(Mutex<Book>);

#[derive(Default)]
struct Book {
    /// The check under way.
    check: &'static str,
    /// The first of each kind.
    misuses: HashMap<Misuse, String>,
    /// Back since this check began, and since the one before.
    returned: [Vec<Slot>; 2],
    /// Where buffers are cut from, while it has room.
    shelf: Option<Arc<Block>>,
}

impl Loans {
    pub(crate) fn for_get(self: &Arc<Self>, len: usize) -> BufferMut {
        BufferMut::new(Loan { slot: self.slot(len), payload: None, loans: self.clone() })
    }

    /// A copy, so that the backend holds its only handle, as with the manager.
    pub(crate) fn for_put(self: &Arc<Self>, payload: &Buffer) -> Result<Buffer> {
        let (bytes, payload) = (payload.bytes()?, Some(payload.clone()));
        let loan = Loan { slot: self.slot(bytes.len()), payload, loans: self.clone() };
        let mut buffer = BufferMut::new(loan);
        buffer.bytes_mut()?.copy_from_slice(bytes);
        Ok(buffer.seal())
    }

    /// A segment for `count` buffers of up to `len` bytes, from which the check's next ones come.
    pub(crate) fn use_segment(&self, count: usize, len: usize) -> Segment {
        let block = Block::new(count * Slot::size(len), Some(Segment::spare_id()));
        self.0.lock().shelf = Some(block.clone());
        block.segment()
    }

    pub(crate) fn leave_segment(&self) {
        self.0.lock().shelf = None;
    }

    /// Looks for late writes, and frees the buffers that have been back for a whole check.
    pub(crate) fn begin(&self, check: &'static str) {
        let mut book = self.0.lock();
        // SAFETY: these are back, so only a backend that breaks its contract writes them.
        let is_written = |slot: &&Slot| !is_all(unsafe { slot.bytes().as_ref() }, RETURNED);
        if let Some(slot) = book.returned.iter().flatten().find(is_written) {
            let problem = format!("a buffer of {} bytes was written after its call", slot.len);
            let lent_in = slot.lent_in;
            book.note(Misuse::LateWrite, lent_in, &problem);
        }
        book.returned[1] = mem::take(&mut book.returned[0]);
        (book.check, book.shelf) = (check, None);
    }

    pub(crate) fn first(&self, misuse: Misuse) -> Option<String> {
        self.0.lock().misuses.get(&misuse).cloned()
    }

    fn slot(&self, len: usize) -> Slot {
        let (size, book) = (Slot::size(len), self.0.lock());
        let shelved = book.shelf.clone().and_then(|block| Some((block.take(size)?, block)));
        let (start, block) = shelved.unwrap_or_else(|| (0, Block::new(size, None)));
        Slot { block, start, len, lent_in: book.check }
    }
}

impl Book {
    fn note(&mut self, misuse: Misuse, check: &str, problem: &str) {
        self.misuses.entry(misuse).or_insert_with(|| format!("in \"{check}\", {problem}"));
    }
}

/// Whether a payload was read from a buffer that was already back.
pub(crate) fn was_returned(payload: &[u8]) -> bool {
    payload.last() == Some(&RETURNED) && is_all(&payload[payload.len() / 2..], RETURNED)
}

/// One `memcmp`, which is fast in a debug build too.
fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.split_last().is_none_or(|(last, rest)| *last == value && *rest == bytes[1..])
}

/// Aligned memory that starts as guard bytes.
struct Block {
    memory: BufferMut,
    segment: Option<u64>,
    taken: AtomicUsize,
}

impl Block {
    fn new(size: usize, segment: Option<u64>) -> Arc<Self> {
        let memory = BufferMut::zeroed(size);
        // SAFETY: the span is writable, at least this long, and nobody else's yet.
        unsafe { memory.span().cast::<u8>().write_bytes(GUARD, size) };
        Arc::new(Self { memory, segment, taken: AtomicUsize::new(0) })
    }

    fn take(&self, size: usize) -> Option<usize> {
        Some(self.taken.fetch_add(size, Relaxed)).filter(|start| start + size <= self.memory.len())
    }

    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.memory.len());
        // SAFETY: just checked.
        let start = unsafe { self.memory.span().cast::<u8>().add(range.start) };
        NonNull::slice_from_raw_parts(start, range.len())
    }

    fn segment(self: &Arc<Self>) -> Segment {
        let (id, whole) = (self.segment.unwrap_or_default(), self.part(0..self.memory.len()));
        // SAFETY: the block owns the span.
        unsafe {
            Segment::new(id, whole, Location::Host, self.clone(), Arc::<Self>::downgrade(self))
        }
    }
}

/// A part of a block that is never used twice: a guard, a buffer with its padding, and a guard.
#[derive(Clone)]
struct Slot {
    block: Arc<Block>,
    start: usize,
    len: usize,
    lent_in: &'static str,
}

impl Slot {
    fn size(len: usize) -> usize {
        len.next_multiple_of(ALIGNMENT) + 2 * GUARD_LEN
    }

    fn bytes(&self) -> NonNull<[u8]> {
        self.block.part(self.start..self.start + Self::size(self.len))
    }
}

struct Loan {
    slot: Slot,
    /// For a put: what it must still hold at the end.
    payload: Option<Buffer>,
    loans: Arc<Loans>,
}

// SAFETY: the slot is initialised and this loan's alone, and the block lives as long as it does.
unsafe impl Memory for Loan {
    fn span(&self) -> NonNull<[u8]> {
        let Slot { block, start, len, .. } = &self.slot;
        block.part(start + GUARD_LEN..start + Slot::size(*len) - GUARD_LEN)
    }

    fn payload_len(&self) -> usize {
        self.slot.len
    }

    fn placement(&self) -> Option<Placement> {
        let offset = (self.slot.start + GUARD_LEN) as u64;
        self.slot.block.segment.map(|segment| Placement { epoch: 0, segment, offset })
    }

    fn segment(&self) -> Option<Segment> {
        self.slot.block.segment.map(|_| self.slot.block.segment())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (slot, Slot { len, lent_in, .. }) = (self.slot.bytes(), self.slot.clone());
        // SAFETY: the last handle is gone, so this is the only access.
        let slot = unsafe { slice::from_raw_parts_mut(slot.cast().as_ptr(), slot.len()) };
        let (before, rest) = slot.split_at(GUARD_LEN);
        let (padded, after) = rest.split_at(rest.len() - GUARD_LEN);
        let (bytes, padding) = padded.split_at(len);
        let is_overrun = !is_all(before, GUARD) || !is_all(after, GUARD);
        let stored = self.payload.as_ref().and_then(|payload| payload.bytes().ok());
        let is_changed = stored.is_some_and(|stored| bytes != stored || !is_all(padding, GUARD));
        slot.fill(RETURNED);

        let mut book = self.loans.0.lock();
        if is_overrun {
            let problem =
                format!("memory outside a buffer of {len} bytes and its padding was written");
            book.note(Misuse::Overrun, lent_in, &problem);
        }
        if is_changed {
            let problem = format!("a put wrote to its payload of {len} bytes, or to the padding");
            book.note(Misuse::PayloadChanged, lent_in, &problem);
        }
        book.returned[0].push(self.slot.clone());
    }
}
