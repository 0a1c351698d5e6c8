//! Passes a pool to another process, with every buffer where it lies.
//!
//! Both processes map the segments for a while, so each keeps its pool *frozen* unless it is the
//! owner. A frozen pool gives out nothing, zeroes nothing and retires nothing.

use std::{io, ops::Range, os::fd::OwnedFd, sync::Arc};

use kvrack_backend::{ALIGNMENT, Buffer, BufferMut, Error, ErrorKind, Result};
use tokio::runtime::Handle;

use crate::{
    block::{Block, Owner, Segment, address},
    mapping::Mapping,
    placement::Paging,
    pool::{Pool, PoolOptions, Shared},
    space::{MAX_SEGMENT, Space, padded},
};

/// A frozen pool's books. An address has the segment in its upper half, and the offset in its lower.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct PoolImage {
    pub epoch: u64,
    pub capacity: u64,
    pub is_huge: bool,
    pub next_segment: u64,
    /// Each one's number, and whether it is leaving. The oldest comes first.
    pub segments: Vec<(u64, bool)>,
    pub free: Vec<Range<u64>>,
    /// The addresses of the buffers that are to be zeroed when they drop.
    pub marked: Vec<u64>,
}

/// A buffer's address and its length.
pub type Extent = (u64, u32);

/// A pool that has come from another process. It is frozen.
#[allow(missing_docs)]
pub struct Adopted {
    pub pool: Pool,
    pub sealed: Vec<Buffer>,
    pub writable: Vec<BufferMut>,
    /// All else that the other process had in use. Hold it until that process has exited.
    pub rest: Vec<Buffer>,
}

/// What a range of the pool is for, with its position in the caller's list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    Free,
    Sealed(usize),
    Writable(usize),
}

impl Pool {
    /// Freezes the pool, and gives its books and the file of each segment.
    pub async fn freeze(&self) -> io::Result<(PoolImage, Vec<OwnedFd>)> {
        self.0.state.lock().space.freeze();
        self.wait_while(|state| state.space.is_zeroing()).await;
        let state = self.0.state.lock();
        let space = &state.space;
        let image = PoolImage {
            epoch: self.epoch(),
            capacity: space.capacity(),
            is_huge: self.is_huge(),
            next_segment: state.segments_made,
            segments: space.segments().map(|it| (it.id, space.is_leaving(it.id))).collect(),
            free: space.unused_ranges().collect(),
            marked: space.marked().collect(),
        };
        Ok((image, space.segments().map(|it| it.file.try_clone()).collect::<io::Result<_>>()?))
    }

    /// Makes this process the pool's owner. No other process may thaw it from then on.
    pub fn thaw(&self) {
        let dropped = self.0.state.lock().space.thaw();
        dropped.into_iter().for_each(|range| self.0.clone().release(range));
        self.0.changed.notify_waiters();
    }

    /// Whether it may be another process's by now.
    pub fn is_frozen(&self) -> bool {
        self.0.state.lock().space.is_frozen()
    }

    /// Whether its segments ask for reserved huge pages.
    pub fn is_huge(&self) -> bool {
        self.0.paging.huge
    }

    /// Blocks while it fills this process's page tables, which spares an adopted pool its faults.
    pub fn warm(&self) {
        let mappings: Vec<_> =
            self.0.state.lock().space.segments().map(|it| Arc::downgrade(&it.mapping)).collect();
        mappings.iter().filter_map(|it| it.upgrade()).for_each(|mapping| mapping.warm());
    }

    /// Maps a pool that another process has frozen, and gives a buffer for each extent. Only
    /// `sealed` extents may repeat. It takes its capacity and its page size from the image.
    pub fn adopt(
        options: &PoolOptions,
        image: &PoolImage,
        files: Vec<OwnedFd>,
        [sealed, writable]: [&[Extent]; 2],
    ) -> Result<Adopted> {
        let mut paging = Paging::resolve(options.hugepages, options.numa, 0)?;
        paging.huge = image.is_huge;
        let options = PoolOptions { capacity: image.capacity, ..options.clone() };
        let pool = Self::empty(&options, paging, image.epoch, Handle::current())?;
        // A block takes the pool's lock when it drops, so these outlive the hold below.
        let mut blocks = Blocks {
            sealed: vec![None; sealed.len()],
            writable: writable.iter().map(|_| None).collect(),
            rest: Vec::new(),
        };
        let mut state = pool.0.state.lock();
        state.space.freeze();
        state.segments_made = image.next_segment;
        for (&(id, is_leaving), file) in image.segments.iter().zip(files) {
            let (mapping, owner) = (Mapping::import(&file)?, Arc::<Shared>::downgrade(&pool.0));
            let is_newest = state.space.segments().all(|it| it.id < id) && id < image.next_segment;
            if mapping.len() as u64 > MAX_SEGMENT || !is_newest {
                return Err(unsound());
            }
            let node = (pool.0.paging.nodes.len() > 1).then(|| mapping.node()).flatten();
            let segment = Segment {
                epoch: image.epoch,
                id,
                mapping: mapping.into(),
                file,
                node,
                pool: owner,
            };
            state.space.add_used(segment, is_leaving);
        }
        let free =
            image.free.iter().map(|it| (it.start, it.end.saturating_sub(it.start), Use::Free));
        let uses = (sealed.iter().zip((0..).map(Use::Sealed)))
            .chain(writable.iter().zip((0..).map(Use::Writable)))
            .map(|(&(start, len), purpose)| (start, len.into(), purpose));
        let mut uses: Vec<_> = uses.chain(free).collect();
        uses.sort_unstable();
        let divided = blocks.divide(&mut state.space, &uses, &image.marked);
        drop(state);
        let Blocks { sealed, writable, rest } = blocks;
        let all = sealed.into_iter().collect::<Option<_>>().zip(writable.into_iter().collect());
        let (sealed, writable) = divided.and(all).ok_or_else(unsound)?;
        Ok(Adopted { pool, sealed, writable, rest })
    }

    /// Where a pool buffer of this length lies.
    pub fn extent(at: kvrack_backend::Placement, len: usize) -> Extent {
        (address(at.segment, at.offset), len as u32)
    }
}

struct Blocks {
    sealed: Vec<Option<Buffer>>,
    writable: Vec<Option<BufferMut>>,
    rest: Vec<Buffer>,
}

impl Blocks {
    /// Cuts each segment into the `uses`, which are sorted, and the gaps between them. It fails if
    /// two overlap or one lies outside the segments. It drops no block.
    fn divide(
        &mut self,
        space: &mut Space,
        uses: &[(u64, u64, Use)],
        marked: &[u64],
    ) -> Option<()> {
        let mut uses = uses.chunk_by(|a, b| a.0 == b.0).peekable();
        for segment in space.segments().cloned().collect::<Vec<_>>() {
            let Range { start: mut next, end } = segment.addresses();
            let block = |start: u64, len: u64| Block {
                segment: segment.clone(),
                offset: start as u32,
                len: len as u32,
            };
            loop {
                let same = uses.next_if(|same| same[0].0 < end);
                let start = same.map_or(end, |same| same[0].0);
                if start < next || !start.is_multiple_of(ALIGNMENT as u64) {
                    return None;
                } else if start > next {
                    // It may hold a chunk that a clear has taken.
                    space.wipe_on_release(next);
                    self.rest.push(Buffer::new(block(next, start - next)));
                }
                let Some(same @ &[(_, len, purpose), ..]) = same else { break };
                let is_shareable =
                    |it: &(u64, u64, Use)| matches!(it.2, Use::Sealed(_)) && it.1 == len;
                if !(1..=end - start).contains(&len)
                    || (same.len() > 1 && !same.iter().all(is_shareable))
                {
                    return None;
                }
                next = start + padded(len as usize);
                match purpose {
                    Use::Free => space.make_free(start..next),
                    Use::Writable(at) => {
                        self.writable[at] = Some(BufferMut::new(block(start, len)))
                    }
                    Use::Sealed(_) => {
                        let buffer = Buffer::new(block(start, len));
                        for (.., purpose) in same {
                            if let Use::Sealed(at) = purpose {
                                self.sealed[*at] = Some(buffer.clone());
                            }
                        }
                    }
                }
                if purpose != Use::Free && marked.binary_search(&start).is_ok() {
                    space.wipe_on_release(start);
                }
            }
        }
        uses.next().is_none().then_some(())
    }
}

fn unsound() -> Error {
    Error::new(ErrorKind::Damaged, "the pool's buffers overlap, or lie outside its segments")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shortage;

    const LEN: usize = 1 << 20;

    #[tokio::test]
    async fn an_adopted_pool_gives_out_only_what_was_free_and_the_frozen_one_writes_nothing() {
        let options = PoolOptions { capacity: 4 << 20, preallocate: true, ..Default::default() };
        let old = Pool::new(&options, Handle::current()).unwrap();
        let [cached, slot, unlisted] = [1, 2, 3].map(|byte| {
            let mut buffer = old.reserve(LEN).unwrap();
            buffer.bytes_mut().unwrap().fill(byte);
            buffer.seal()
        });
        old.wipe_on_release(&cached);
        let [at, slot_at] = [&cached, &slot].map(|it| Pool::extent(it.placement().unwrap(), LEN));
        let adopt = async |extents: [&[Extent]; 2]| {
            let (image, files) = old.freeze().await.unwrap();
            Pool::adopt(&options, &image, files, extents)
        };
        let outside = (address(7, 0), 1);
        for wrong in [[at, (at.0 + 4096, 1)], [at, (at.0, 1)], [at, outside], [at, slot_at]] {
            assert!(adopt([&wrong, &[slot_at]]).await.is_err(), "{wrong:?}");
        }
        let Adopted { pool, sealed, writable, rest } =
            adopt([&[at, at], &[slot_at]]).await.unwrap();
        assert_eq!([&old, &pool].map(|it| it.reserve(1).err()), [Some(Shortage::Growing); 2]);
        drop((cached, slot));
        old.wipe().await;

        pool.thaw();
        let mut fourth = pool.reserve(LEN).unwrap();
        fourth.bytes_mut().unwrap().fill(4);
        assert_eq!(pool.reserve(1).err(), Some(Shortage::Full));
        let bytes = [sealed[1].bytes(), writable[0].bytes(), unlisted.bytes()];
        assert!(bytes.into_iter().zip(1..).all(|(bytes, byte)| bytes.unwrap() == vec![byte; LEN]));

        drop((sealed, rest));
        pool.wipe().await;
        assert_eq!(pool.usage().used, 2 * LEN as u64);
        assert!(pool.reserve(LEN).unwrap().bytes().unwrap().iter().all(|byte| *byte == 0));
    }
}
